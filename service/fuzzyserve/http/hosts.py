"""Validates the Host header, so that a web page cannot reach the server by DNS rebinding."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import ip_address

_HOST_HEADER_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)
_CACHE_SIZE = 64


def make_host_filter(allowed_hosts: Sequence[str]) -> Callable[[bytes], bool]:
    """Return a predicate on the header's value. It is cached, since every request calls it."""
    patterns = ("localhost", "*.localhost", *allowed_hosts)

    @lru_cache(_CACHE_SIZE)
    def is_allowed_host(header: bytes) -> bool:
        if not header or "*" in patterns:  # a browser always sends the header
            return True
        match = _HOST_HEADER_PATTERN.fullmatch(header.decode("latin-1").strip().lower())
        if match is None:
            return False
        host = match[1] or match[2]
        return _is_ip_address(host) or any(fnmatchcase(host, pattern) for pattern in patterns)

    return is_allowed_host


def _is_ip_address(host: str) -> bool:
    """Return whether `host` is an IP literal, which involves no DNS and cannot be rebound."""
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
