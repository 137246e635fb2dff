"""Packs amplitude terms as a rule base's antecedents, for the code that finds reasons."""

import numpy as np

from ruleengine.jit.compile import kernel
from ruleengine.utils.typing import AnyArray, Int64Array


@kernel
def pack_rule_terms(fields: AnyArray, terms: AnyArray, entries: Int64Array) -> Int64Array:
    """Return the antecedents of `entries`, (entry_count,), as (entry_count, word_count).

    `fields` is `AntecedentLayout.fields`, and `terms` is (rule_count, feature_count). A negative
    entry gives zeros.
    """
    antecedents = np.zeros((len(entries), fields[-1]["word"] + 1), np.int64)
    for index, entry in enumerate(entries):
        for feature in range(len(fields) if entry >= 0 else 0):
            field = fields[feature]
            antecedents[index, field["word"]] |= np.int64(terms[entry, feature]) << field["shift"]
    return antecedents
