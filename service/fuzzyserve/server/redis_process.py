"""One run of the Redis executable, which cannot outlive its parent."""

import shutil
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from fuzzyserve.concurrency import lower_priority
from fuzzyserve.errors import ServiceError

# Stops Redis when stdin closes, which happens however the parent exits, even on SIGKILL.
_WATCHDOG_SCRIPT = 'trap "" INT HUP; read -r _; kill "$0"'
_WRITE_FAILURE_MESSAGES = (b"Can't recover from AOF write error", b"Can't persist AOF for fsync")
_MAX_OUTPUT_LINES = 5
_OUTPUT_TIMEOUT_SECONDS = 1  # a forked child of Redis may still hold the pipe


def find_redis_executable() -> str:
    executable = shutil.which("redis-server") or shutil.which("valkey-server")
    if executable is None:
        raise ServiceError(
            "neither redis-server nor valkey-server is on PATH; install one (version 7.0 or "
            "later), or pass --redis-url"
        )
    return executable


class RedisServerProcess:
    """Reads Redis's output from a pipe, since a full disk would drop it from `redis.log`."""

    def __init__(
        self,
        executable: str,
        options: Mapping[str, str],
        directory: Path,
        lock_descriptor: int,
        on_write_failure: Callable[[], None],
    ) -> None:
        self._log_path = directory / "redis.log"
        self._on_write_failure = on_write_failure
        self._output_lines = deque[bytes](maxlen=_MAX_OUTPUT_LINES)
        command = [executable]
        for name, value in options.items():
            command += [f"--{name}", value]
        # Separate process groups keep Ctrl-C from stopping Redis before requests have drained.
        self._process = subprocess.Popen(
            command,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lock_descriptor],
            process_group=0,
            restore_signals=False,  # ignores SIGXFSZ, so that a file size limit is a write error
        )
        lower_priority(self._process.pid)  # predictions never wait for Redis
        self._watchdog_process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._output_thread = threading.Thread(target=self._copy_output, daemon=True)
        self._output_thread.start()

    def _copy_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for line in pipe:
                self._output_lines.append(line)
                if any(message in line for message in _WRITE_FAILURE_MESSAGES):
                    self._on_write_failure()
                with suppress(OSError), self._log_path.open("ab") as log_file:
                    log_file.write(line)

    def get_exit_status(self) -> int | None:
        return self._process.poll()

    def get_last_output(self) -> str:
        return b"".join(self._output_lines.copy()).decode(errors="replace").strip()

    def stop_process(self) -> None:
        self._process.terminate()
        self._process.wait()
        with self._watchdog_process:
            self._watchdog_process.kill()
        self._output_thread.join(_OUTPUT_TIMEOUT_SECONDS)
