"""Matches different spellings of one category or class. Every interface uses these rules."""

import re
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime

MISSING_TOKENS = ["?", "na", "n/a", "#n/a", "nan", "null", "<null>", "none", "-"]
MISSING_TEXTS = frozenset(["", *MISSING_TOKENS])
# pandas reads these as missing even among text.
NULL_LIKE_TEXTS = frozenset(["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"])
UNKNOWN_INDEX = -1
MISSING_INDEX = -2

_MIN_CASELESS_LENGTH = 3  # in shorter values, such as Aa and aa, case may be significant
_CASELESS_SHORT_VALUES = {"no", "y", "n", "f", "m", "t"}
_INTEGRAL_DECIMAL_PATTERN = re.compile(r"(-?\d+)[.,]0+")
_CODE_PATTERN = re.compile(r"(?!NO|OK)[A-Z]{2}")
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_TRAILING_PERIOD_PATTERN = re.compile(r"(?<=[^.]{2}[^\W\d])\.$")


def normalize_text(text: str) -> str:
    """Apply NFKC normalization, collapse whitespace and fold case."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def make_match_key(text: str) -> Hashable:
    """Return a key that is equal for all spellings of `text`, in any file format."""
    normalized = normalize_text(text)
    if integer_match := _INTEGRAL_DECIMAL_PATTERN.fullmatch(normalized):
        return integer_match[1]
    if _DATE_PATTERN.match(normalized):
        with suppress(ValueError):
            return datetime.fromisoformat(normalized.upper())
    return _TRAILING_PERIOD_PATTERN.sub("", normalized)


def _make_merge_key(text: str) -> str:
    """Return a key that is equal for the spellings that training merges into one value."""
    normalized = _TRAILING_PERIOD_PATTERN.sub("", normalize_text(text))
    if len(normalized) >= _MIN_CASELESS_LENGTH or normalized in _CASELESS_SHORT_VALUES:
        return normalized
    return text.strip()


def find_null_like_texts(texts: Collection[object]) -> set[str]:
    """Return those of `texts` that mean a missing value. Among codes such as DE, NA is a code."""
    null_like = {text for text in NULL_LIKE_TEXTS if text in texts}
    if "NA" in null_like:
        code_count = sum(
            isinstance(text, str) and bool(_CODE_PATTERN.fullmatch(text)) for text in texts
        )
        if code_count > 1 and 2 * code_count > len(texts):
            null_like.remove("NA")
    return null_like


def choose_spellings(texts: Sequence[str], counts: Sequence[int]) -> dict[str, str]:
    """Map each of the distinct `texts` to the most frequent spelling of its value.

    >>> choose_spellings(["Ohio", "ohio ", "Aa", "aa"], [5, 1, 1, 1])["ohio "]
    'Ohio'
    """
    spelling_by_key: dict[str, str] = {}
    return {
        text: spelling_by_key.setdefault(_make_merge_key(text), text)
        for _, text in sorted(zip(counts, texts, strict=True), reverse=True)
    }


class SpellingIndex:
    """Looks up a string among known values when it has no exact match."""

    def __init__(
        self, indexed_texts: Iterable[tuple[int, str]], *, match_missing_tokens: bool
    ) -> None:
        """With `match_missing_tokens`, "" and `MISSING_TOKENS` map to `MISSING_INDEX`."""
        index_by_key: dict[Hashable, int] = {}
        for index, text in indexed_texts:
            key = make_match_key(text)
            index_by_key[key] = UNKNOWN_INDEX if key in index_by_key else index
        missing_keys: list[Hashable] = ["", *MISSING_TOKENS] if match_missing_tokens else []
        self.index_by_key = dict.fromkeys(missing_keys, MISSING_INDEX) | index_by_key

    def find_index(self, text: str) -> int:
        """Return an index, `MISSING_INDEX`, or `UNKNOWN_INDEX` if no value or several match."""
        return self.index_by_key.get(make_match_key(text), UNKNOWN_INDEX)
