"""The thread pools and capacity limits that a worker's requests share."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from starlette.requests import Request
from starlette.types import Scope

from fuzzyserve.concurrency import lower_priority
from fuzzyserve.errors import UnavailableError
from fuzzyserve.settings import Settings

RESOURCES_KEY = "resources"  # in the ASGI lifespan state

# The kernels release the GIL, so a batch's jobs run in parallel while its next chunk is received.
MAX_CONCURRENT_BATCH_JOBS = 2


class CapacityLimiter:
    """Rejects requests over capacity instead of queueing them, since a queue would only grow.

    Not thread-safe: use it only on the event loop.
    """

    def __init__(self, capacity: int, resource_name: str) -> None:
        self._capacity = capacity
        self._resource_name = resource_name
        self._acquired_amount = 0

    def acquire(self, amount: int, already_acquired: int = 0) -> None:
        """Acquire `amount`, or raise `UnavailableError` if other callers hold the full capacity.

        `already_acquired` is the amount that this caller holds, which does not count against it.
        """
        if self._acquired_amount - already_acquired >= self._capacity:
            raise UnavailableError(
                f"the server is overloaded, at its limit of {self._capacity:,} "
                f"{self._resource_name}; retry the request"
            )
        self._acquired_amount += amount

    def release(self, amount: int) -> None:
        self._acquired_amount -= amount

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        self.acquire(1)
        try:
            yield
        finally:
            self.release(1)


class WorkerResources:
    """A worker's thread pools and limiters. The application's lifespan creates and closes them."""

    def __init__(self, settings: Settings) -> None:
        # Each admin job can hold a whole model in memory, so only a few run concurrently.
        self.admin_pool = ThreadPoolExecutor(3, "admin", initializer=lower_priority)
        self.batch_pool = ThreadPoolExecutor(2 * MAX_CONCURRENT_BATCH_JOBS, "batch")
        self.tensor_pool = ThreadPoolExecutor(4, "tensors")
        # Sampling curves is slower than classifying, so it must not occupy the other pools.
        self.curve_pool = ThreadPoolExecutor(1, "sketch")
        self.version_pool = ThreadPoolExecutor(4, "versions")  # loads versions or kernels
        self.batch_limiter = CapacityLimiter(settings.max_batches, "concurrent batches")
        self.body_limiter = CapacityLimiter(256 << 20, "bytes of partially received bodies")
        self.tensor_limiter = CapacityLimiter(512 << 20, "bytes of tensors")

    def close(self) -> None:
        for resource in vars(self).values():
            if isinstance(resource, ThreadPoolExecutor):
                resource.shutdown(wait=False)


def get_resources(scope: Scope) -> WorkerResources:
    resources: WorkerResources = scope["state"][RESOURCES_KEY]
    return resources


async def run_in_admin_pool[Result](
    request: Request, function: Callable[..., Result], *arguments: object
) -> Result:
    pool = get_resources(request.scope).admin_pool
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
