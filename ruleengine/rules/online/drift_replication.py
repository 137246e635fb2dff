"""Replication of the drift monitor with each change, so that any worker can continue the test."""

import copy
from collections.abc import Sequence

import msgspec
import numpy as np

from ruleengine.rules.online.drift import (
    BLOCK_SIZE,
    DriftMonitor,
    DriftReference,
    Observations,
    concatenate_observations,
    count_observations,
)
from ruleengine.utils.typing import AnyArray

type _EncodedArray = tuple[str, tuple[int, ...], bytes]  # dtype, shape and data


class _DriftTestState(msgspec.Struct, array_like=True):
    reference: tuple[list[_EncodedArray], float, float] | None
    evidence: float
    is_suspended: bool
    window_size: int
    history_size: int


class _MonitorUpdate(msgspec.Struct, array_like=True):
    observations: list[_EncodedArray]  # the new ones that the monitor retains, if any
    chunk_size: int
    test_state: _DriftTestState | None  # `None` if only the incomplete block has grown


_DECODER = msgspec.msgpack.Decoder(_MonitorUpdate)


def encode_monitor_update(before: DriftMonitor, after: DriftMonitor) -> bytes:
    """Encode the difference between `before` and `after`, which must derive from a copy of it."""
    new_count = after.observed_count - before.observed_count
    if not new_count:
        return b""
    is_in_block = new_count < before.remaining_count and after.reference is before.reference
    chunks = (
        after.chunks[len(before.chunks) :] if is_in_block else after.get_retained_observations()
    )
    arrays: Sequence[AnyArray] = concatenate_observations(chunks) if chunks else ()
    update = _MonitorUpdate(
        observations=[_encode_array(array[-new_count:]) for array in arrays],
        chunk_size=BLOCK_SIZE - after.remaining_count,
        test_state=None if is_in_block else _encode_test_state(after),
    )
    return msgspec.msgpack.encode(update)


def apply_monitor_update(before: DriftMonitor, encoded: bytes) -> DriftMonitor:
    """Return the updated monitor, or an empty one if `before` has missed earlier updates."""
    update = _DECODER.decode(encoded)
    arrays = list(map(_decode_array, update.observations))
    new_chunks = (Observations._make(arrays),) if arrays else ()
    if update.test_state is not None:
        chunks = (*before.get_retained_observations(), *new_chunks)
        return _restore_monitor(chunks, update.chunk_size, update.test_state)
    if before.remaining_count - count_observations(new_chunks) != BLOCK_SIZE - update.chunk_size:
        return DriftMonitor()
    monitor = copy.copy(before)
    monitor.add_observations(*new_chunks)
    return monitor


def _restore_monitor(
    chunks: tuple[Observations, ...], chunk_size: int, state: _DriftTestState
) -> DriftMonitor:
    monitor = DriftMonitor()
    row_count = count_observations(chunks)
    last_block_end = row_count - chunk_size
    if last_block_end < max(state.window_size, state.history_size):
        return monitor
    monitor.evidence = state.evidence
    monitor.is_suspended = state.is_suspended
    if state.reference:
        arrays, error_rate, confidence = state.reference
        monitor.reference = DriftReference._make(
            [*map(_decode_array, arrays), error_rate, confidence]
        )
    if row_count:
        observations = concatenate_observations(chunks)
        starts = range(last_block_end - state.window_size, last_block_end, BLOCK_SIZE)
        monitor.window = tuple(
            observations.select_rows(slice(start, start + BLOCK_SIZE)) for start in starts
        )
        if state.history_size:
            history_range = slice(last_block_end - state.history_size, last_block_end)
            monitor.history = (observations.select_rows(history_range),)
        monitor.add_observations(observations.select_rows(slice(last_block_end, None)))
    return monitor


def _encode_test_state(monitor: DriftMonitor) -> _DriftTestState:
    reference = None
    if monitor.reference:
        *arrays, error_rate, confidence = monitor.reference
        reference = list(map(_encode_array, arrays)), error_rate, confidence
    return _DriftTestState(
        reference=reference,
        evidence=monitor.evidence,
        is_suspended=monitor.is_suspended,
        window_size=count_observations(monitor.window),
        history_size=count_observations(monitor.history),
    )


def _encode_array(array: AnyArray) -> _EncodedArray:
    return array.dtype.str, array.shape, array.tobytes()


def _decode_array(encoded: _EncodedArray) -> AnyArray:
    dtype, shape, data = encoded
    return np.frombuffer(data, dtype).reshape(shape)
