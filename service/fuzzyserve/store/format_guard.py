"""Keeps workers of different releases from writing to the same Redis."""

from fuzzyserve.errors import IncompatibleRedisError
from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.keys import FORMAT_VERSION, STORE_KEY
from fuzzyserve.store.lua import load_script

RAISE_FIELD_SCRIPT = load_script("raise_field")


class FormatGuard:
    """On a cluster no model's script can read the format, so each worker polls it instead."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._stored_version: int | None = None

    def refresh_version(self) -> int:
        """Return the stored format version, or 0 for an empty Redis. Raise if it is too new."""
        self._stored_version = int(self._client.execute("HGET", STORE_KEY, "format") or 0)
        _check_version(self._stored_version)
        return self._stored_version

    def is_earlier_format(self) -> bool:
        """Return whether workers of an earlier release may still use Redis, as last polled."""
        return 0 < (self._stored_version or 0) < FORMAT_VERSION

    def prepare_write(self) -> None:
        """Call before changing a model. Until then, an earlier release can share Redis."""
        if self._stored_version != FORMAT_VERSION:
            self._stored_version = int(
                self._client.write_script(RAISE_FIELD_SCRIPT, [STORE_KEY], "format", FORMAT_VERSION)
            )
            _check_version(self._stored_version)


def _check_version(stored_version: int) -> None:
    if stored_version > FORMAT_VERSION:
        raise IncompatibleRedisError(
            f"Redis holds data of format {stored_version} and this release reads up to "
            f"{FORMAT_VERSION}; upgrade fuzzyserve"
        )
