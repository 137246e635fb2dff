"""Selects the tables of two and three features, from the residuals of the main effects."""

from collections.abc import Iterable, Sequence
from itertools import batched, combinations, compress

import numpy as np

from ruleengine.additive.training.booster import Booster
from ruleengine.additive.training.calibration import compute_softmax
from ruleengine.additive.training.components import Component, ComponentFactory
from ruleengine.utils.typing import Float64Array

_MAX_CANDIDATE_FEATURES = 24
_MAX_PAIRS = 48
_MAX_TRIPLES = 40
_EXTENDED_PAIRS = 10  # the best ones, to each of which a third feature is added
_THIRD_FEATURE_PAIRS = 24  # a third feature is in one of the best pairs, or is one of the strongest
_STRONGEST_FEATURES = 8
_CANDIDATE_BATCH_SIZE = 64  # bounds the memory of candidates

_MAX_SPARSE_FEATURES = 10
_MAX_SPARSE_TABLES = 32
_MIN_SPARSE_Z_SCORE = 4.5  # of the best sparse table, unless high-cardinality features dominate
_MIN_HIGH_CARDINALITY_SHARE = 0.5  # of the main effects' size
_MIN_PEAK_Z_SCORE = 2.5
_Z_SCORE_SHRINKAGE = 3.0

_MAX_CONTRIBUTIONS = 1 << 21  # cells times classes, of the dense tables and of the sparse ones

type FeatureSet = tuple[int, ...]


def select_interactions(
    factory: ComponentFactory, booster: Booster, main_effects: Sequence[Component], max_axes: int
) -> list[Component]:
    """Return the components of the interactions. `booster` must have fitted `main_effects`."""
    strengths = np.array(
        [
            compute_strength(main_effects[index], booster.get_contributions(index))[1]
            for index in range(len(factory.features))
        ]
    )
    candidates = (-strengths).argsort(kind="stable")[:_MAX_CANDIDATE_FEATURES].tolist()
    pairs = _rank_by_gain(factory, booster, combinations(sorted(candidates), 2))
    triples = []
    if max_axes > 2:
        third_features = {index for pair in pairs[:_THIRD_FEATURE_PAIRS] for index in pair}
        third_features.update(candidates[:_STRONGEST_FEATURES])
        extensions = {
            tuple(sorted((*pair, index)))
            for pair in pairs[:_EXTENDED_PAIRS]
            for index in third_features.difference(pair)
        }
        triples = _rank_by_gain(factory, booster, sorted(extensions))
    class_count = len(booster.intercepts)
    dense_sets = pairs[:_MAX_PAIRS] + triples[:_MAX_TRIPLES]
    dense = _limit_size(map(factory.create_dense, dense_sets), class_count)
    sparse_sets = _select_sparse_sets(factory, booster, candidates, strengths, max_axes)
    sparse = _limit_size(map(factory.create_sparse, sparse_sets), class_count)
    return [*dense, *sparse, *map(factory.create_frequency_component, sparse)]


def compute_strength(
    component: Component, contributions: Float64Array
) -> tuple[Float64Array, float]:
    """Return each class's mean contribution over the rows, and their mean standard deviation."""
    shares = np.bincount(component.cells[1], minlength=len(contributions)) / len(component.cells[1])
    means = shares @ contributions
    return means, float(np.sqrt(shares @ (contributions - means) ** 2).mean())


def _limit_size(components: Iterable[Component], class_count: int) -> list[Component]:
    selected = []
    contribution_count = 0
    for component in components:
        contribution_count += component.record["cell_count"][0] * class_count
        if contribution_count > _MAX_CONTRIBUTIONS:
            break
        selected.append(component)
    return selected


def _rank_by_gain(
    factory: ComponentFactory, booster: Booster, feature_sets: Iterable[FeatureSet]
) -> list[FeatureSet]:
    gain_by_set: dict[FeatureSet, float] = {}
    for batch in batched(feature_sets, _CANDIDATE_BATCH_SIZE, strict=False):
        gains = booster.compute_tree_gains(list(map(factory.create_dense, batch)))
        gain_by_set.update(zip(batch, gains.tolist(), strict=True))
    return sorted(gain_by_set, key=gain_by_set.__getitem__, reverse=True)


def _select_sparse_sets(
    factory: ComponentFactory,
    booster: Booster,
    candidates: list[int],
    strengths: Float64Array,
    max_axes: int,
) -> list[FeatureSet]:
    """Return the sets of categorical features whose combinations have correlated residuals."""
    feature_indices = [
        index
        for index in candidates
        if factory.is_categorical(index) and not factory.is_constrained(index)
    ][:_MAX_SPARSE_FEATURES]
    feature_sets = [
        feature_set
        for axis_count in range(2, max_axes + 1)
        for feature_set in combinations(sorted(feature_indices), axis_count)
        if any(map(factory.is_high_cardinality, feature_set))
    ]
    if not feature_sets:
        return []
    z_scores = _compute_z_scores(booster, map(factory.create_sparse, feature_sets))
    is_high_cardinality = list(map(factory.is_high_cardinality, range(len(strengths))))
    share = strengths[is_high_cardinality].sum() / (strengths.sum() or 1.0)
    if z_scores.max() < _MIN_SPARSE_Z_SCORE and share < _MIN_HIGH_CARDINALITY_SHARE:
        return []
    best_indices = (-z_scores).argsort(kind="stable")[:_MAX_SPARSE_TABLES]
    return [feature_sets[index] for index in best_indices]


def select_peak_components(factory: ComponentFactory, booster: Booster) -> list[Component]:
    """Return those for the numbers whose single values have effects that a curve misses."""
    components = factory.create_peak_components()
    return list(compress(components, _compute_z_scores(booster, components) > _MIN_PEAK_Z_SCORE))


def _compute_z_scores(booster: Booster, components: Iterable[Component]) -> Float64Array:
    """Test, for each component, whether the held-out residuals within its cells correlate."""
    # The commonest class stands for all, which keeps the cost independent of their number.
    class_index = booster.intercepts.argmax()
    probabilities = compute_softmax(booster.get_held_out_scores())[:, class_index]
    residuals = (
        probabilities - (booster.held_out_classes == class_index)
    ) * booster.held_out_weights
    powers = [residuals, residuals**2, residuals**4]
    z_scores = []
    for component in components:
        cells = component.cells[1, booster.held_out_rows].astype(np.intp)
        sums, squares, fourth_powers = (np.bincount(cells, power) for power in powers)
        weights = 1 / (squares + _Z_SCORE_SHRINKAGE)
        variance = 2 * (weights**2 * (squares**2 - fourth_powers)).sum()
        z_scores.append((weights * (sums**2 - squares)).sum() / np.sqrt(max(variance, 0) + 1e-9))
    return np.array(z_scores)
