"""`core.spelling.normalize_text` in SQL, for the characters that it converts one at a time.

The databases' own functions lack NFKC and case folding, or depend on the locale.
"""

import unicodedata
from collections.abc import Iterable
from functools import cache
from itertools import chain, groupby

from sqlglot import exp

from ruleengine.sql.expressions import call_function, fill_template

_WHITESPACE = "\t\n\r\xa0"
# Latin, Greek, Cyrillic, Armenian, Hebrew and Arabic; Vietnamese; punctuation; kana.
_CHECKED_RANGES = ((0x20, 0x6FF), (0x1E00, 0x1EFF), (0x2010, 0x20BF), (0x3001, 0x30FF))
# CJK ideographs, Hangul syllables and emoji, which have no other form.
_CASELESS_RANGES = "\u4e00-\u9fff\uac00-\ud7a3\U0001f300-\U0001f64f"


def _is_simple(character: str) -> bool:
    """Return whether NFKC leaves `character` unchanged in any context of such characters."""
    category = unicodedata.category(character)
    return character.isascii() or (
        category[0] in "LPS" and unicodedata.is_normalized("NFKC", character)
    )


@cache
def _list_simple_characters() -> list[str]:
    codes = chain.from_iterable(range(first, last + 1) for first, last in _CHECKED_RANGES)
    return [text for text in map(chr, codes) if text.isprintable() and _is_simple(text)]


@cache
def _make_unsupported_pattern() -> str:
    runs = groupby(enumerate(_list_simple_characters()), lambda pair: ord(pair[1]) - pair[0])
    ranges = [f"{run[0][1]}-{run[-1][1]}" for run in (list(pairs) for _, pairs in runs)]
    return f"[^{''.join(ranges)}{_CASELESS_RANGES}{_WHITESPACE}]"


def normalize_text(text: exp.Expr, known_texts: Iterable[str]) -> exp.Expr:
    """Return the normalized `text`, or NULL if it has an unsupported character.

    A letter keeps its case if the result could not be one of the normalized `known_texts` anyway.
    """
    alphabet = set(chain.from_iterable(known_texts))
    replacements = dict.fromkeys(_WHITESPACE, " ")
    result = text
    for character in _list_simple_characters():
        folded = character.casefold()
        if folded != character and alphabet.issuperset(folded):
            if len(folded) == 1:
                replacements[character] = folded
            else:
                result = call_function("REPLACE", result, character, folded)
    result = call_function(
        "TRANSLATE", result, "".join(replacements), "".join(replacements.values())
    )
    return fill_template(
        "CASE WHEN NOT :text ~ :pattern THEN TRIM(REGEXP_REPLACE(:result, ' +', ' ', 'g')) END",
        text=text,
        pattern=_make_unsupported_pattern(),
        result=result,
    )
