"""The text of rules, in each feature's own units: formatting and substring search."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from ruleengine.core.features import (
    RARE_VALUE_PLACEHOLDER,
    CategoricalFeature,
    CategorySet,
    ContinuousFeature,
    Feature,
    LabelRange,
)
from ruleengine.core.json_writer import escape_text
from ruleengine.core.reasons import format_range
from ruleengine.core.scalars import Scalar, format_scalar
from ruleengine.preprocessing.partitions import make_label_names
from ruleengine.rules.kernels.layout import ANY, FIRST_TERM, MISSING, get_first_group_term
from ruleengine.utils.formatting import format_distinct
from ruleengine.utils.typing import AnyArray, BoolArray, Int64Array

RULE_PREFIX = "IF "
CONJUNCTION = " AND "
_DEFAULT_LABEL_NAMES = make_label_names(5)

_MAX_SEARCHED_TERMS = 4_000_000
_MIN_SEARCH_BATCH_SIZE = 2_000
_MAX_SEARCH_BATCH_SIZE = 150_000
_MAX_DENSE_KEYS = 1 << 16
# States of the search automaton. In state `_EMPTY_PREFIX_STATE + n`, the text that has been read
# ends with the first n characters of the phrase.
_START_STATE, _ACCEPT_STATE, _EMPTY_PREFIX_STATE = range(3)


class RuleFormatter:
    """Formats rules, caching the text of each condition. `redact` omits rare categories."""

    def __init__(self, features: Sequence[Feature], *, redact: bool = False) -> None:
        self._features = features
        self._redact = redact
        self._condition_cache: list[dict[int, str]] = [{} for _ in features]
        self._formatted_labels: dict[str, tuple[list[str | None], list[str]]] = {}

    def format_condition(self, feature_index: int, term: int) -> str:
        cache = self._condition_cache[feature_index]
        if term not in cache:
            feature = self._features[feature_index]
            text = "missing" if term == MISSING else self._format_term(feature, term - FIRST_TERM)
            cache[term] = f"{feature.name} is {text}"
        return cache[term]

    def _format_term(self, feature: Feature, term_index: int) -> str:
        group_index = FIRST_TERM + term_index - get_first_group_term(feature)
        is_group = group_index >= 0
        if isinstance(feature, CategoricalFeature):
            category_set = feature.groups[group_index] if is_group else CategorySet((term_index,))
            return _format_category_set(feature, category_set, self._redact)
        if feature.name not in self._formatted_labels:
            self._formatted_labels[feature.name] = _format_labels(feature)
        names, peaks = self._formatted_labels[feature.name]
        if is_group:
            return _format_label_range(
                names, peaks, feature.groups[group_index], bool(feature.date)
            )
        name = names[term_index]
        if name is None:
            position = term_index * (len(_DEFAULT_LABEL_NAMES) - 1) / max(1, len(peaks) - 1)
            name = _DEFAULT_LABEL_NAMES[round(position)]
        return f"{name} (about {peaks[term_index]})"

    def format_conditions(self, terms: Sequence[int]) -> list[str]:
        caches_and_terms = zip(self._condition_cache, terms, strict=True)
        conditions = [
            cache.get(term) or self.format_condition(feature_index, term)
            for feature_index, (cache, term) in enumerate(caches_and_terms)
            if term != ANY
        ]
        return conditions or ["anything"]

    def format_rule(self, terms: Sequence[int], consequent: Scalar) -> str:
        return format_rule(self.format_conditions(terms), consequent)


def format_example_count(example_count: float) -> str:
    """Format `example_count`. That of a pinned rule, 0, gives an empty string."""
    if example_count >= 1:
        return f"{example_count:,.0f}"
    return f"{example_count:.1g}" if example_count else ""


def _format_consequent(consequent: Scalar) -> str:
    return f" THEN {format_scalar(consequent)}"


def format_rule(conditions: Sequence[str], consequent: Scalar) -> str:
    antecedent = CONJUNCTION.join(conditions) or "anything"
    return f"{RULE_PREFIX}{antecedent}{_format_consequent(consequent)}"


def encode_rule_prefix(has_conditions: bool) -> bytes:
    """Return the JSON of an explained rule between its id and its conditions."""
    return b',"text":"' + escape_text(RULE_PREFIX + ("" if has_conditions else "anything"))


def encode_consequent(consequent: Scalar) -> bytes:
    """Return the JSON of an explained rule between its conditions and its weight's value."""
    return escape_text(_format_consequent(consequent)) + b'","weight":'


def _join_alternatives(names: Sequence[str]) -> str:
    """Join `names` as in "a, b or c"."""
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _format_category_set(
    feature: CategoricalFeature, category_set: CategorySet, redact: bool
) -> str:
    names = [
        feature.format_exact_value(feature.categories[category_index])
        for category_index in category_set.indices
        if not (redact and feature.is_rare(category_index))
    ]
    if len(names) < len(category_set.indices):
        names.append(RARE_VALUE_PLACEHOLDER)
    if category_set.negated:
        if feature.missing and not category_set.missing:
            names.append("missing")
        return f"not {_join_alternatives(names)}" if names else "anything"
    if category_set.missing:
        names.append("missing")
    return _join_alternatives(names) or "nothing"


def _format_labels(feature: ContinuousFeature) -> tuple[list[str | None], list[str]]:
    """Return each label's name, or `None` if that would repeat its peak, and the peak's text."""
    peaks = [label.peak for label in feature.labels]
    pairs = zip(feature.labels, format_distinct(peaks), strict=True)
    names = [None if label.name == peak else label.name for label, peak in pairs]
    return names, feature.format_values(peaks)


def _format_label_range(
    names: list[str | None], peaks: list[str], label_range: LabelRange, is_date: bool
) -> str:
    first, last, includes_missing = label_range
    low = peaks[first] if first > 0 else None
    high = peaks[last] if last < len(peaks) - 1 else None
    text = format_range(low, high, is_date)
    if low is None and high is None:
        return "anything" if includes_missing else text
    if names[first] is not None:
        end_names = dict.fromkeys(names[index] or peaks[index] for index in (first, last))
        text = f"{' to '.join(end_names)} ({text})"
    return f"{text}, or missing" if includes_missing else text


def get_search_batch_size(feature_count: int) -> int:
    """Return the maximum number of rules for one search, which blocks updates while it runs."""
    batch_size = _MAX_SEARCHED_TERMS // feature_count
    return min(max(batch_size, _MIN_SEARCH_BATCH_SIZE), _MAX_SEARCH_BATCH_SIZE)


def iter_search_batches(rule_count: int, feature_count: int) -> Iterator[slice]:
    batch_size = get_search_batch_size(feature_count)
    return (slice(start, start + batch_size) for start in range(0, rule_count, batch_size))


def _compute_next_state(phrase: str, state: int, fragment: str) -> int:
    text = phrase[: max(0, state - _EMPTY_PREFIX_STATE)] + fragment.casefold()
    if state == _ACCEPT_STATE or phrase in text:
        return _ACCEPT_STATE
    start = text.find(phrase[0], max(0, len(text) - len(phrase)))
    while start >= 0 and not phrase.startswith(text[start:]):
        start = text.find(phrase[0], start + 1)
    return _EMPTY_PREFIX_STATE + (len(text) - start if start >= 0 else 0)


def _advance_states(
    states: Int64Array, symbols: AnyArray, transition: Callable[[int, int], int]
) -> Int64Array:
    """Return each rule's next state, calling `transition` once per distinct (state, symbol)."""
    symbol_count = int(symbols.max()) + 1
    keys = states * symbol_count + symbols
    if (int(states.max()) + 1) * symbol_count <= _MAX_DENSE_KEYS:
        next_states = np.bincount(keys)
        table_indices = distinct_keys = np.flatnonzero(next_states)
    else:
        distinct_keys, keys = np.unique(keys, return_inverse=True)
        next_states = np.empty_like(distinct_keys)
        table_indices = np.arange(len(distinct_keys))
    next_states[table_indices] = [
        transition(*divmod(key, symbol_count)) for key in distinct_keys.tolist()
    ]
    return next_states.take(keys)


def search_rule_text(
    phrase: str,
    term_columns: Iterable[AnyArray],
    format_condition: Callable[[int, int], str],
    consequents: AnyArray,
    classes: Sequence[Scalar],
) -> BoolArray:
    """Return whether the text of each rule contains `phrase`, ignoring case.

    `term_columns` yields each feature's terms. `format_condition` takes a feature index and a term.

    The rules are never formatted in full. A rule's text has one fragment per condition, and many
    rules share each fragment. So an automaton, whose state is the matched prefix of `phrase`, reads
    all rules one feature at a time, and computes each distinct transition once.
    """
    if not phrase or not len(consequents):
        return np.ones(len(consequents), np.bool_)
    read_fragment = partial(_compute_next_state, phrase.casefold())

    def read_condition(feature_index: int, state: int, term: int) -> int:
        if term == ANY:
            return state
        prefix = RULE_PREFIX if state == _START_STATE else CONJUNCTION
        return read_fragment(state, prefix + format_condition(feature_index, term))

    def read_consequent(state: int, class_index: int) -> int:
        if state == _START_STATE:  # the rule has no condition
            return read_fragment(state, format_rule([], classes[class_index]))
        return read_fragment(state, _format_consequent(classes[class_index]))

    states = np.full(len(consequents), _START_STATE)
    for feature_index, terms in enumerate(term_columns):
        states = _advance_states(states, terms, partial(read_condition, feature_index))
    return np.asarray(_advance_states(states, consequents, read_consequent) == _ACCEPT_STATE)
