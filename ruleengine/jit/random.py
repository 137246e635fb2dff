"""A counter-based random number generator, so that kernels are reproducible and stateless."""

import numpy as np

from ruleengine.jit.compile import inline

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIX_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_MIX_SHIFT = np.uint64(32)


@inline
def generate_random_bits(counter: int) -> int:
    """Return 63 random bits that depend only on `counter`."""
    bits = (np.uint64(counter) + _GOLDEN_GAMMA) * _GOLDEN_GAMMA
    bits = (bits ^ (bits >> _MIX_SHIFT)) * _MIX_MULTIPLIER
    bits = (bits ^ (bits >> _MIX_SHIFT)) * _MIX_MULTIPLIER
    return int(np.int64((bits ^ (bits >> _MIX_SHIFT)) >> np.uint64(1)))


@inline
def extract_uniform(bits: int, draw_index: int) -> float:
    """Return one of three independent uniform numbers in `bits`. `draw_index` is 0, 1 or 2."""
    return ((bits >> (21 * draw_index)) & 0x1FFFFF) / 0x200000
