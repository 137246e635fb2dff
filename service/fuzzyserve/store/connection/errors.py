"""Translates the errors of redis-py."""

from collections.abc import Iterator
from contextlib import contextmanager

import redis
from redis.exceptions import NoPermissionError, RedisClusterException

from fuzzyserve.errors import IncompatibleRedisError, StorageFullError, UnavailableError


@contextmanager
def translate_redis_errors() -> Iterator[None]:
    """Raise a `ServiceError` for each error of redis-py."""
    try:
        yield
    except redis.OutOfMemoryError:
        raise StorageFullError("Redis is at its memory limit; delete a model or raise it") from None
    except redis.AuthenticationError as error:
        raise IncompatibleRedisError(f"Redis refused the login: {error}") from None
    except NoPermissionError as error:
        raise IncompatibleRedisError(f"the Redis user lacks a permission: {error}") from None
    except (redis.RedisError, RedisClusterException) as error:
        if str(error).startswith("MISCONF"):
            raise StorageFullError(f"Redis cannot write to its disk: {error}") from None
        raise UnavailableError(f"Redis is unavailable: {error}") from None
