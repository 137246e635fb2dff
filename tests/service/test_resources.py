"""The thread pools and limiters that the application's lifespan owns."""

from contextlib import closing

import pytest

from fuzzyserve.errors import UnavailableError
from fuzzyserve.http.capacity import WorkerResources
from fuzzyserve.settings import Settings


def test_resources_are_independent_and_close_shuts_down_pools():
    settings = Settings(max_batches=1)
    with closing(WorkerResources(settings)) as first, closing(WorkerResources(settings)) as second:
        first.batch_limiter.acquire(1)
        second.batch_limiter.acquire(1)
        with pytest.raises(UnavailableError):
            first.batch_limiter.acquire(1)
    for pool in (first.admin_pool, first.batch_pool, first.tensor_pool, first.curve_pool):
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(int)
