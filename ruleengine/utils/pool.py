"""A pool of objects that are expensive to create and that one thread at a time may use."""

from collections.abc import Callable


class ObjectPool[T]:
    """Grows to the peak number of objects in concurrent use, and never shrinks."""

    def __init__(self) -> None:
        self._idle: list[T] = []

    def acquire(self, factory: Callable[[], T]) -> T:
        try:
            return self._idle.pop()
        except IndexError:
            return factory()

    def release(self, instance: T) -> None:
        self._idle.append(instance)
