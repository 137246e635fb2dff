"""The hashes that assign entries to buckets and verify a table. They are part of the format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruleengine.core.changes import Change, PackedCodes
from ruleengine.jit.compile import inline, kernel
from ruleengine.utils.typing import Float64Array, Int64Array, UInt8Array, as_readonly

type HashArray = NDArray[np.uint64]

_FNV_OFFSET_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)
_MIX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WIDTH_BITS = np.uint64(32)


class ChangeDigest(NamedTuple):
    hashes: HashArray  # (deleted_count + entry_count,): of the deleted codes, then the set ones
    checksums: HashArray  # (entry_count,)


@inline
def _mix_hash(state: np.uint64) -> np.uint64:
    state = (state ^ (state >> _HALF_WIDTH_BITS)) * _MIX_MULTIPLIER
    return state ^ (state >> _HALF_WIDTH_BITS)


@kernel
def _hash_byte_strings(data: UInt8Array, offsets: Int64Array) -> HashArray:
    """Return the mixed FNV-1a hash of each string in `data`; `offsets` is (string_count + 1,)."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for entry in range(len(hashes)):
        state = _FNV_OFFSET_BASIS
        for offset in range(offsets[entry], offsets[entry + 1]):
            state = (state ^ data[offset]) * _FNV_PRIME
        hashes[entry] = _mix_hash(state)
    return hashes


@kernel
def _compute_checksums(hashes: HashArray, value_bits: HashArray) -> HashArray:
    """`hashes` and the result are (entry_count,); `value_bits` is (entry_count, value_count)."""
    checksums = hashes.copy()
    for entry in range(len(hashes)):
        state = hashes[entry]
        for bits in value_bits[entry]:
            state += _MIX_MULTIPLIER
            if bits != 0:  # so that zeros at the end of a row do not change the checksum
                checksums[entry] += _mix_hash(_mix_hash(state) ^ bits)
    return checksums


def _hash_codes(codes: PackedCodes) -> HashArray:
    return _hash_byte_strings(as_readonly(codes.data), as_readonly(codes.offsets))


def _view_as_uint64(values: Float64Array) -> HashArray:
    return as_readonly(values).view(np.uint64)


def compute_bucket_hashes(codes: PackedCodes) -> Int64Array:
    """Return the 32 bits that select each code's bucket."""
    return (_hash_codes(codes) >> _HALF_WIDTH_BITS).view(np.int64)


def compute_digest(change: Change) -> ChangeDigest:
    hashes = _hash_codes(change.codes)
    checksums = _compute_checksums(hashes, _view_as_uint64(change.values))
    return ChangeDigest(np.concatenate([_hash_codes(change.deleted_codes), hashes]), checksums)


def aggregate_digests(
    digests: Sequence[ChangeDigest], *, assume_unique: bool = False
) -> tuple[int, int]:
    """Return the entry count and checksum after applying the changes to an empty table.

    `assume_unique` asserts that no code occurs twice, which saves a sort.
    """
    checksums = np.concatenate([digest.checksums for digest in digests])
    if not assume_unique:
        hashes = np.concatenate([digest.hashes for digest in digests])
        is_set = np.concatenate(
            [
                np.arange(len(digest_hashes)) >= len(digest_hashes) - len(digest_checksums)
                for digest_hashes, digest_checksums in digests
            ]
        )
        is_last = np.zeros(len(hashes), np.bool_)
        _, reversed_indices = np.unique(hashes[::-1], return_index=True)
        is_last[::-1][reversed_indices] = True
        checksums = checksums[is_last[is_set]]
    return len(checksums), int(checksums.sum())
