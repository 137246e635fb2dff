"""Polling with `wait_until` and `wait_until_async`."""

import asyncio
import threading
import time

import pytest

from fuzzyserve.concurrency import wait_until, wait_until_async


@pytest.mark.parametrize(
    ("max_interval", "expected_delays"), [(None, [2, 2, 2, 2]), (5, [2, 3, 4.5, 5])]
)
def test_wait_until_returns_first_truthy_result(monkeypatch, max_interval, expected_delays):
    results = iter([None, False, None, None, "ready"])
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    assert wait_until(lambda: next(results), interval=2, max_interval=max_interval) == "ready"
    assert delays == expected_delays


def test_wait_until_returns_none_after_timeout():
    start = time.monotonic()
    assert wait_until(lambda: False, interval=0.001, timeout=0.02) is None
    assert time.monotonic() - start >= 0.02
    assert wait_until(lambda: True, interval=1, timeout=0)


def test_wait_until_returns_none_once_stop_event_is_set():
    stop_event = threading.Event()
    assert wait_until(stop_event.set, interval=3600, stop_event=stop_event) is None


def test_wait_until_async_returns_whether_condition_held():
    results = [True, False, False]

    async def pop_result():
        return bool(results) and results.pop()

    assert asyncio.run(wait_until_async(pop_result, interval=0.001))
    assert not asyncio.run(wait_until_async(pop_result, interval=0.001, timeout=0.02))
