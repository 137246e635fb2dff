"""Checks the JSON token kernels against msgspec."""

import numba
import numpy as np
import pytest
from msgspec.json import encode

from ruleengine.core import json_writer
from ruleengine.core.json_writer import SpanTable, TokenWriter, escape_text
from ruleengine.core.kernels.json_tokens import (
    FIRST_CUSTOM_KIND,
    FRAGMENT_KIND,
    HEX_KIND,
    MAX_DECIMALS,
    append_number,
    append_token,
    round_to_digits,
)


@numba.njit
def append_numbers(tokens, values, decimals):
    count = 0
    for value in values:
        count = append_number(tokens, count, value, decimals)
        count = append_token(tokens, count, FRAGMENT_KIND, 0)
    return count


@pytest.mark.parametrize("decimals", [1, 9, 12, MAX_DECIMALS])
def test_numbers_equal_msgspec(decimals):
    rng = np.random.default_rng(decimals)
    powers = 10.0 ** np.arange(-20, 20)
    values = np.concatenate(
        [
            rng.normal(size=3000) * rng.choice(powers, 3000),
            rng.integers(-1000, 1000, 1000) / 8,
            *(powers * factor for factor in (1, -1, 1 - 1e-15, 1 - 1e-10)),
            [0.0, -0.0, 1e250],
        ]
    )
    writer = TokenWriter([b","], None, 2 * len(values))
    text = writer.write_json(append_numbers(writer.tokens, values, decimals))
    expected = np.rint(values * 10.0**decimals) / 10.0**decimals + 0.0
    assert text.split(b",")[:-1] == list(map(encode, expected.tolist()))


@pytest.mark.parametrize("digit_count", [1, 12])
def test_significant_digits_are_rounded_like_format(digit_count):
    rng = np.random.default_rng(digit_count)
    exponents = rng.integers(digit_count - 1 - MAX_DECIMALS, digit_count, 3000)
    mantissas = rng.integers(10 ** (digit_count - 1), 10**digit_count, 3000)
    ties = [float(f"0.{m}5e{e + 1}") for m, e in zip(mantissas, exponents, strict=True)]
    round_value = numba.njit(lambda value: round_to_digits(value, digit_count))
    for value in [0.0, 1.0, 0.25, 1 - 1e-16, *ties, *rng.uniform(1, 10, 3000) * 10.0**exponents]:
        rounded, decimals = round_value(value)
        assert rounded == float(f"{value:.{digit_count}g}") == round(rounded, decimals)


def test_custom_tokens_survive_cache_eviction_and_buffer_growth(monkeypatch):
    monkeypatch.setattr(json_writer, "_MAX_CACHED_FRAGMENTS", 50)

    def format_token(kind, value):
        return escape_text(f'"{kind}\n日本\\' * value)

    rng = np.random.default_rng(0)
    writer = TokenWriter([b"literal"], format_token, 42)
    for _ in range(20):
        tokens = np.c_[FIRST_CUSTOM_KIND + rng.integers(3, size=40), rng.integers(99, size=40)]
        key = int(rng.integers(1 << 62))
        writer.tokens[:] = [*tokens, (FRAGMENT_KIND, 0), (HEX_KIND, key)]
        expected = b"".join(format_token(*token) for token in tokens.tolist())
        assert writer.write_json(42) == b"%bliteral%016x" % (expected, key)


def test_spans_are_concatenated_in_given_order():
    table = SpanTable()
    empty, comma = table.add_fragments([b"", b","])
    first, second = table.add_spans(b"abcdef", np.array([3, 0]), np.array([6, 4]))
    assert table.concatenate_spans(np.array([second, comma, empty, first, empty])) == b"abcd,def"
