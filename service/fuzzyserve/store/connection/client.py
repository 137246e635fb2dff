"""Routes each command to the primary that holds its key, and waits for replication."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import redis
from redis.exceptions import AskError, MovedError, TryAgainError

from fuzzyserve.concurrency import wait_until
from fuzzyserve.errors import ServiceError, UnavailableError
from fuzzyserve.store.connection.barrier import INFO_COMMAND, make_barrier_command
from fuzzyserve.store.connection.errors import translate_redis_errors
from fuzzyserve.store.connection.monitor import (
    Primary,
    PrimaryMonitor,
    format_shortage,
)
from fuzzyserve.store.connection.node import (
    Command,
    check_replies,
    make_script_command,
    send_commands,
)
from fuzzyserve.store.connection.quorum import ReplicaCounts
from fuzzyserve.store.connection.url import COMMAND_TIMEOUT_SECONDS, parse_redis_url

REPLICATION_TIMEOUT_SECONDS = 2

_RETRY_DELAY_SECONDS = 0.02
_PIPELINE_SIZE = 100


def _get_key(command: Command) -> str:
    key: str = command[3 if command[0] == "EVAL" else 1]
    return key


class RedisClient:
    """Thread-safe. Replies are raw RESP2 values, and every error is a `ServiceError`.

    A command is repeated only if Redis has refused it, so none is applied twice.
    """

    def __init__(
        self,
        url: str,
        password: str | None = None,
        sentinel_password: str | None = None,
        replica_count: int | None = None,
    ) -> None:
        self.monitor = PrimaryMonitor(
            parse_redis_url(url, password), sentinel_password, replica_count
        )

    def close(self) -> None:
        self.monitor.close()

    def execute(self, *command: object) -> Any:
        """Execute a command whose result may be lost in a failover."""
        return self.read([command])[0]

    def run_script(self, script: str, keys: Sequence[str], *arguments: object) -> Any:
        return self.execute(*make_script_command(script, keys, *arguments))

    def read(
        self, commands: Sequence[Command], needs_replication: Callable[[Any], object] | None = None
    ) -> list[Any]:
        """Pipeline `commands`, whose keys share a slot.

        If `needs_replication(replies)` is true, wait until the replicas have all that was read.
        """
        key = _get_key(commands[0])

        def read_replies(primary: Primary, connection: Any) -> list[Any]:
            replies = check_replies(send_commands(connection, commands))
            if primary.quorum.required_count and needs_replication and needs_replication(replies):
                _write_and_wait(primary, connection, make_barrier_command(key))
            return replies

        return self._call_primary(key, read_replies)

    def write_script(self, script: str, keys: Sequence[str], *arguments: object) -> Any:
        """Run a script, and wait until the replicas have its writes and all earlier ones."""
        command = make_script_command(script, keys, *arguments)
        self.check_replicas(keys[0])
        return self._call_primary(
            keys[0], lambda primary, connection: _write_and_wait(primary, connection, command)
        )

    def check_replicas(self, key: str) -> None:
        """Refuse a write in advance if too few replicas answer, so that it has no effect."""
        if not wait_until(
            lambda: self.monitor.get_primary(key).quorum.is_met(),
            interval=_RETRY_DELAY_SECONDS,
            timeout=REPLICATION_TIMEOUT_SECONDS,
        ):
            raise UnavailableError(format_shortage(self.monitor.get_primary(key).quorum))

    def read_each(self, commands: Sequence[Command]) -> list[Any]:
        """Return the reply to each of `commands`, in any slots, or `None` if it failed.

        An unavailable shard or a migrating slot therefore does not affect the other commands.
        """
        indices_by_primary = defaultdict(list)
        for index, command in enumerate(commands):
            if primary := self.monitor.find_primary(_get_key(command)):
                indices_by_primary[primary].append(index)
        results: list[Any] = [None] * len(commands)
        has_moved = False
        for primary, indices in indices_by_primary.items():
            for start in range(0, len(indices), _PIPELINE_SIZE):
                batch = indices[start : start + _PIPELINE_SIZE]
                try:
                    replies = primary.node.execute_commands(*(commands[index] for index in batch))
                except redis.RedisError:
                    break
                for index, reply in zip(batch, replies, strict=True):
                    results[index] = None if isinstance(reply, Exception) else reply
                    has_moved |= isinstance(reply, MovedError)
        if has_moved:
            self.monitor.refresh_primaries(is_degraded=True)
        return results

    @translate_redis_errors()
    def _call_primary[Result](self, key: str, job: Callable[[Primary, Any], Result]) -> Result:
        deadline = time.monotonic() + COMMAND_TIMEOUT_SECONDS
        while True:
            primary = self.monitor.get_primary(key)
            connection = primary.node.pool.get_connection()
            try:
                return job(primary, connection)
            except (AskError, TryAgainError, redis.ReadOnlyError) as error:
                if time.monotonic() > deadline:
                    raise _explain_redirect(error) from None
                if isinstance(error, redis.ReadOnlyError):
                    connection.disconnect()
                # ASK is not followed: a model's keys are usable only together, once all have moved.
                is_misrouted = isinstance(error, MovedError | redis.ReadOnlyError)
            finally:
                primary.node.pool.release(connection)
            if is_misrouted:
                self.monitor.refresh_primaries(is_degraded=True)
            time.sleep(_RETRY_DELAY_SECONDS)


def _explain_redirect(error: redis.ResponseError) -> ServiceError:
    cause = error if isinstance(error, redis.ReadOnlyError) else "a cluster slot is being migrated"
    return UnavailableError(f"Redis is unavailable: {cause}")


def _write_and_wait(primary: Primary, connection: Any, command: Command) -> Any:
    """`WAIT` covers only the writes of its own connection, and the ones before them."""
    quorum = primary.quorum
    awaited_count = quorum.required_count
    commands = [command]
    if is_counting := primary.has_info and not quorum.is_fixed:
        commands.append(INFO_COMMAND)  # a replica may have connected since the last probe
    if awaited_count:
        commands.append(_make_wait_command(awaited_count))
    replies = send_commands(connection, commands)
    (result,) = check_replies(replies[:1])
    if is_counting and (counts := ReplicaCounts.from_info(replies[1])):
        quorum.record_counts(counts, may_decrease=False)
    if quorum.required_count > awaited_count:
        awaited_count = quorum.required_count
        replies = send_commands(connection, [_make_wait_command(awaited_count)])
    if not awaited_count:
        return result
    # From here on no error may look like a refusal, which would repeat the command.
    if isinstance(count := replies[-1], Exception):
        cause = f"Redis could not wait for its replicas ({count})"
    elif count < awaited_count:
        cause = (
            f"only {count} of the {awaited_count} required Redis replicas answered within "
            f"{REPLICATION_TIMEOUT_SECONDS} s"
        )
    else:
        return result
    raise UnavailableError(f"{cause}, so a change may or may not take effect; retry")


def _make_wait_command(replica_count: int) -> Command:
    return ("WAIT", replica_count, 1000 * REPLICATION_TIMEOUT_SECONDS)
