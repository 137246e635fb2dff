"""Parses a Redis URL, including the `redis+sentinel` scheme that redis-py lacks."""

from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from fuzzyserve.errors import ServiceError

type Address = tuple[str, int]
type ConnectionOptions = dict[str, Any]

COMMAND_TIMEOUT_SECONDS = 10

_CONNECT_TIMEOUT_SECONDS = 2
_DEFAULT_SENTINEL_PORT = 26379
_SENTINEL_SUFFIX = "+sentinel"


class RedisUrl(NamedTuple):
    options: ConnectionOptions  # for the connection pool of a data node
    sentinels: tuple[Address, ...] = ()
    service_name: str = ""


def parse_redis_url(url: str, password: str | None = None) -> RedisUrl:
    """`password` applies unless `url` has one."""
    try:
        is_sentinel = urlsplit(url.partition("//")[0]).scheme.endswith(_SENTINEL_SUFFIX)
        parsed = _parse_sentinel_url(url) if is_sentinel else RedisUrl(_parse_node_url(url))
        options = {
            "password": password,
            "max_connections": 64,
            "timeout": COMMAND_TIMEOUT_SECONDS,
            "socket_timeout": COMMAND_TIMEOUT_SECONDS,
            "socket_connect_timeout": _CONNECT_TIMEOUT_SECONDS,
            "connection_class": redis.Connection,
            **parsed.options,
            "retry": Retry(NoBackoff(), 0),  # a retried script could apply twice
            "protocol": 2,
        }
        pool = redis.BlockingConnectionPool(**options)  # type: ignore[no-untyped-call]
        pool.connection_class(**pool.connection_kwargs)  # validates the URL's options now
    except ValueError, TypeError, redis.RedisError:  # its message could quote the password
        raise ServiceError(
            "the Redis URL is not valid: it is redis://HOST:PORT, rediss://HOST:PORT, unix://PATH "
            "or redis+sentinel://HOST:PORT[,HOST:PORT...]/SERVICE, with options that redis-py "
            "knows. A password with special characters goes in FUZZYSERVE_REDIS_PASSWORD",
            "redis_url",
        ) from None
    return parsed._replace(options=options)


def _parse_node_url(url: str) -> ConnectionOptions:
    return dict(parse_url(url))  # type: ignore[no-untyped-call]


def _parse_sentinel_url(url: str) -> RedisUrl:
    scheme, _, remainder = url.partition("://")
    remainder, _, query = remainder.partition("?")
    authority, _, path = remainder.partition("/")
    credentials, _, hosts = authority.rpartition("@")
    service_name, _, database = path.partition("/")
    sentinels = []
    for host in hosts.split(","):
        location = urlsplit(f"//{host.strip()}")
        if not (location.hostname and service_name):
            raise ValueError("a Sentinel URL needs hosts and a service name")
        sentinels.append((location.hostname, location.port or _DEFAULT_SENTINEL_PORT))
    node_scheme = scheme.lower().removesuffix(_SENTINEL_SUFFIX)
    options = _parse_node_url(f"{node_scheme}://{credentials}@/{int(database or 0)}?{query}")
    return RedisUrl(options, tuple(sentinels), unquote(service_name))
