"""Load generation with wrk, for a server on loopback."""

import json
import secrets
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

# Posts the lines of a file round-robin, and prints the fields of `WrkResult` as a JSON array.
# With a token, it sends that and starts each example with a new id.
_LUA_SCRIPT = """
local requests, count, id_prefix = {}, 0, nil
function init(arguments)
  local headers = {["Content-Type"] = "application/json"}
  id_prefix = arguments[3]
  if id_prefix then headers.Authorization = "Bearer " .. arguments[2] end
  for line in io.lines(arguments[1]) do
    local body = id_prefix and '{"id":"' .. id_prefix .. '@@@@@@@@@",' .. line:sub(2) or line
    requests[#requests + 1] = wrk.format("POST", nil, headers, body)
  end
end
function request()
  count = count + 1
  local text = requests[count % #requests + 1]
  if not id_prefix then return text end
  local offset = text:find("@@@@@@@@@", 1, true)
  return text:sub(1, offset - 1) .. string.format("%09d", count) .. text:sub(offset + 9)
end
function done(summary, latency)
  local errors = summary.errors
  print(string.format("[%f, %f, %f, %d, %d]", summary.requests / summary.duration * 1e6,
    latency:percentile(99) / 1e3, latency.max / 1e3,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout, summary.requests))
end
"""


class WrkResult(NamedTuple):
    requests_per_second: float
    p99_ms: float
    max_latency_ms: float
    failure_count: int
    request_count: int


class WrkProcess:
    """A wrk process that starts immediately, and posts `bodies` to `url` for at most `seconds`."""

    def __init__(
        self,
        url: str,
        bodies: list[bytes],
        directory: Path,
        seconds: int,
        connection_count: int = 32,
        token: str | None = None,
    ) -> None:
        script_path = directory / "load.lua"
        bodies_path = directory / "bodies"
        script_path.write_text(_LUA_SCRIPT)
        bodies_path.write_bytes(b"".join(bodies))
        options = ["-t1", f"-c{connection_count}", f"-d{seconds}s", "--timeout", "10s"]
        token_arguments = [token, secrets.token_hex(4)] if token else []
        self._process = subprocess.Popen(
            ["wrk", *options, "-s", script_path, url, "--", bodies_path, *token_arguments],
            stdout=subprocess.PIPE,
        )

    def wait(self) -> WrkResult:
        output, _ = self._process.communicate()
        return WrkResult(*json.loads(output.splitlines()[-1]))

    def stop(self) -> WrkResult:
        self._process.send_signal(signal.SIGINT)
        return self.wait()
