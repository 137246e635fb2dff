"""Reference implementations of inference and learning in exact fractions, to check the kernels."""

import math
from collections import defaultdict
from fractions import Fraction

import numpy as np

from ruleengine.core.features import CategoricalFeature

ANY_TERM, MISSING_TERM, FIRST_VALUE_TERM = 0, 1, 2


def decode_term(feature, term):
    """Return a term's label or category indices, whether it is negated, and if it allows null."""
    count = len(feature.categories if isinstance(feature, CategoricalFeature) else feature.labels)
    if term < FIRST_VALUE_TERM + count:
        return [term - FIRST_VALUE_TERM] * (term != MISSING_TERM), False, term == MISSING_TERM
    group = feature.groups[term - FIRST_VALUE_TERM - count]
    if isinstance(feature, CategoricalFeature):
        return group
    return range(group.first, group.last + 1), False, group.missing


def compute_label_distance(feature, labels, value):
    peaks = sorted({label.peak for label in feature.labels})
    position = np.interp(value, peaks, range(len(peaks)))
    steps = [peaks.index(feature.labels[label].peak) for label in labels]
    return max(min(steps) - position, position - max(steps), 0) / (feature.reach or 1)


def compute_membership(feature, term, value):
    if term == ANY_TERM:
        return Fraction(1)
    indices, is_negated, allows_missing = decode_term(feature, term)
    if value is None:
        return Fraction(allows_missing)
    if isinstance(feature, CategoricalFeature):
        return Fraction((value in [feature.categories[index] for index in indices]) != is_negated)
    if feature.reach and indices:
        distance = compute_label_distance(feature, indices, value)
        return Fraction(2 ** (-9 * distance**2) if distance < 1 else 0)
    return sum(
        (compute_triangular_membership(feature.labels[index], value) for index in indices),
        Fraction(0),
    )


def compute_triangular_membership(label, value):
    foot = label.left if value < label.peak else label.right
    if value == label.peak or foot is None:
        return Fraction(1)
    if foot == label.peak:
        return Fraction(0)
    return max(0, (Fraction(value) - Fraction(foot)) / (Fraction(label.peak) - Fraction(foot)))


def compute_firing_strength(features, terms, example, t_norm):
    degrees = map(compute_membership, features, terms, example, strict=True)
    return min(degrees) if t_norm == "minimum" else math.prod(degrees)


def compute_rule_distance(features, terms, weight, example):
    total = -0.3 * math.log(weight)
    for feature, term, value in zip(features, terms, example, strict=True):
        if isinstance(feature, CategoricalFeature) or value is None or term < FIRST_VALUE_TERM:
            total += 1 - compute_membership(feature, term, value)
        else:
            total += compute_label_distance(feature, decode_term(feature, term)[0], value) ** 2
    return total


def select_best_terms(features, example):
    def select_best_term(feature, value):
        count = len(
            feature.categories if isinstance(feature, CategoricalFeature) else feature.labels
        )
        return max(
            range(MISSING_TERM, FIRST_VALUE_TERM + count),
            key=lambda term: compute_membership(feature, term, value),
        )

    return tuple(map(select_best_term, features, example, strict=True))


def compute_class_sums(features, examples, classes, weights, t_norm, weighting):
    """Return each antecedent's sum for each class."""
    own_antecedents = [select_best_terms(features, example) for example in examples]
    sums = {terms: defaultdict(Fraction) for terms in own_antecedents}
    for example, terms, class_value, weight in zip(
        examples, own_antecedents, classes, weights, strict=True
    ):
        for rule in sums if weighting == "all-examples" else [terms]:
            strength = compute_firing_strength(features, rule, example, t_norm)
            sums[rule][class_value] += strength * Fraction(weight)
    return sums
