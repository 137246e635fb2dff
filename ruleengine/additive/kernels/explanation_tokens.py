"""The JSON tokens of an additive model's explanation, whose order `explain.py` decides."""

import numpy as np

from ruleengine.core.kernels.json_tokens import (
    FIRST_CUSTOM_KIND,
    append_literal,
    append_number,
)
from ruleengine.jit.compile import inline
from ruleengine.utils.typing import Int64Array

DECIMALS = 9  # of every number in an explanation
DECIMAL_SCALE = 10.0**DECIMALS
MAX_FIXED_TOKENS = 20  # of a row, besides those of its reasons
MAX_REASON_TOKENS = 6

LITERALS = {
    (NO_RULE := 0): b'{"rule":null}\n',
    (NO_RULE_ID := 1): b'{"rule":{"id":null',
    (QUOTE := 2): b'"',
    (MATCHING := 3): b',"matching":',
    (SUPPORT := 4): b',"support":',
    (WITHHELD := 5): b',"withheld":true',
    (END_OF_RULE := 6): b"}}\n",
    (REASONS := 7): b'},"reasons":[',
    (FIRST_REASON := 8): b'{"text":"',
    (NEXT_REASON := 9): b'},{"text":"',
    (BASELINE := 10): b'],"baseline":',
    (BASELINE_AFTER_REASON := 11): b'}],"baseline":',
    (REMAINDER := 12): b',"remainder":',
    (END := 13): b"}\n",
}

# The comments give a token's value, and its text.
RULE_ID_KIND = FIRST_CUSTOM_KIND  # a table: from the start of the row to the table's part of the id
RULE_TEXT_KIND = RULE_ID_KIND + 1  # the number of conditions: the text before them
CONSEQUENT_KIND = RULE_TEXT_KIND + 1  # a class: from the last condition to the weight
FEATURES_KIND = CONSEQUENT_KIND + 1  # a table: from the last condition to the contribution
# Each axis has two kinds, whose value is a condition. The second starts with a conjunction.
FIRST_CONDITION_KIND = FEATURES_KIND + 1


@inline
def append_member(tokens: Int64Array, count: int, literal: int, value: float) -> int:
    return append_number(tokens, append_literal(tokens, count, literal), value, DECIMALS)


@inline
def round_for_display(value: float) -> float:
    return float(np.rint(value * DECIMAL_SCALE) / DECIMAL_SCALE)
