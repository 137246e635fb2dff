"""A durable Redis server that `serve` runs as a child process."""

import errno
import fcntl
import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import quote

from fuzzyserve.concurrency import wait_until
from fuzzyserve.disk import translate_write_errors
from fuzzyserve.errors import ServiceError
from fuzzyserve.server.aof_repair import has_unterminated_tail, repair_tail
from fuzzyserve.server.disk_monitor import DiskMonitor
from fuzzyserve.server.redis_process import RedisServerProcess, find_redis_executable
from fuzzyserve.server.redis_version import check_data_version
from fuzzyserve.store.aof_directory import AofDirectory, SpaceLevel
from fuzzyserve.store.server_control import ServerControl

logger = logging.getLogger(__name__)

# The Redis process of a server that was just killed may still be closing its files.
_LOCK_TIMEOUT_SECONDS = 10
_MAX_SOCKET_PATH_LENGTH = 100
_POLL_INTERVAL_SECONDS = 0.25
_MAX_RESTART_INTERVAL_SECONDS = 5

_OPTIONS = {
    "port": "0",
    "unixsocket": "redis.sock",
    "unixsocketperm": "600",
    "appendonly": "yes",
    "aof-load-truncated": "no",  # `repair_tail` does that
    "save": "",
    "maxmemory-policy": "noeviction",
    "loglevel": "warning",
}


@contextmanager
def run_embedded_redis(data_dir: Path) -> Iterator[str]:
    """Run Redis on the data in `data_dir`, restarting it if it exits, and yield its URL."""
    executable = find_redis_executable()
    aof_directory = AofDirectory(data_dir)
    redis_directory = aof_directory.redis_directory
    with ExitStack() as stack:
        with translate_write_errors("Redis's data", data_dir):
            redis_directory.mkdir(mode=0o700, exist_ok=True)
            lock_file = stack.enter_context((redis_directory / "lock").open("w"))
        _acquire_file_lock(lock_file, data_dir)
        # Redis binds the socket by a relative path. Clients need an absolute path that is within
        # the length limit of Unix sockets.
        socket_directory = redis_directory
        if len(bytes(redis_directory / "redis.sock")) > _MAX_SOCKET_PATH_LENGTH:
            socket_directory = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "redis"
            socket_directory.symlink_to(redis_directory)
        url = f"unix://{quote(str(socket_directory / 'redis.sock'))}"
        control = stack.enter_context(closing(ServerControl(url)))
        supervisor = _RedisSupervisor(executable, aof_directory, lock_file, control)
        stack.callback(supervisor.stop_server)
        supervisor.start_server()
        if aof_directory.get_space_level() is SpaceLevel.EXHAUSTED:
            raise aof_directory.make_full_error()  # a worker could not register, nor become ready
        supervisor.monitor_thread.start()
        yield url


def _acquire_file_lock(lock_file: IO[str], data_dir: Path) -> None:
    def try_lock() -> bool:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    if not wait_until(try_lock, interval=0.05, timeout=_LOCK_TIMEOUT_SECONDS):
        raise ServiceError(
            f"another fuzzyserve is using {data_dir}; stop it, or pass another --data-dir"
        )


class _RedisSupervisor:
    """Starts Redis, monitors its disk, and restarts it if it exits."""

    def __init__(
        self,
        executable: str,
        aof_directory: AofDirectory,
        lock_file: IO[str],
        control: ServerControl,
    ) -> None:
        self._executable = executable
        self._aof_directory = aof_directory
        self._lock_file = lock_file
        self._control = control
        self._disk_monitor = DiskMonitor(aof_directory, control)
        self._process: RedisServerProcess | None = None
        self._stop_event = threading.Event()
        self.monitor_thread = threading.Thread(target=self._monitor_server, daemon=True)

    def start_server(self) -> None:
        """Wait until Redis has loaded its data, or raise `ServiceError` with the cause."""
        aof_directory = self._aof_directory
        for path in aof_directory.redis_directory.glob("temp-rewriteaof-*"):
            path.unlink(missing_ok=True)  # left by an interrupted rewrite
        if has_unterminated_tail(aof_directory):
            repair_tail(aof_directory)
        while (output := self._launch_process()) is not None:
            if not repair_tail(aof_directory):
                check_data_version(self._executable, aof_directory.path, output)
                if os.strerror(errno.ENOSPC) in output:
                    raise aof_directory.make_full_error()
                raise ServiceError(
                    f"Redis failed to start. If the files in {aof_directory.path} are damaged, "
                    f"restore a backup. The last lines of its log:\n{output}"
                )

    def _launch_process(self) -> str | None:
        """Return Redis's last output if it exits before it is ready."""
        process = self._process = RedisServerProcess(
            self._executable,
            _OPTIONS | self._disk_monitor.prepare_start(),
            self._aof_directory.redis_directory,
            self._lock_file.fileno(),
            self._disk_monitor.record_write_failure,
        )
        wait_until(
            lambda: self._control.count_keys() is not None or process.get_exit_status() is not None,
            interval=0.02,
            stop_event=self._stop_event,
        )
        if process.get_exit_status() is None:
            self._aof_directory.replenish_reserve()
            return None
        process.stop_process()
        return process.get_last_output()

    def _monitor_server(self) -> None:
        interval = _POLL_INTERVAL_SECONDS
        while not self._stop_event.wait(interval):
            try:
                self._poll_server()
                interval = _POLL_INTERVAL_SECONDS
            except (ServiceError, OSError) as error:
                if interval == _POLL_INTERVAL_SECONDS:  # only the first failure
                    logger.error("Redis is unavailable, and is being retried: %s", error)
                interval = min(2 * interval, _MAX_RESTART_INTERVAL_SECONDS)

    def _poll_server(self) -> None:
        if self._process and (exit_status := self._process.get_exit_status()) is not None:
            logger.error("Redis exited with status %s; starting it again", exit_status)
            self._stop_process()
        if self._process is None:
            try:
                self.start_server()
            except BaseException:
                self._stop_process()
                raise
        self._disk_monitor.poll_disk()

    def _stop_process(self) -> None:
        if self._process:
            self._process.stop_process()
            self._process = None

    def stop_server(self) -> None:
        self._stop_event.set()
        if self.monitor_thread.is_alive():
            self.monitor_thread.join()
        self._stop_process()
