"""The transfer of a model from start to finish: plan selection, adaptation and the report."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from ruleengine.core.changes import Change
from ruleengine.core.features import ContinuousFeature, FrozenModel
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import LabeledBatch, Model
from ruleengine.core.persistence import build_model
from ruleengine.drift.training import sample_rows, store_distributions
from ruleengine.transfer.selection import (
    LevelFrequencies,
    SourceModel,
    compute_correct_mask,
    compute_out_of_fold_mask,
    select_model_columns,
)
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import AnyArray, Float64Array

MIN_TRANSFER_ROWS = 10
MAX_TRANSFER_ROWS = 200_000
_MAX_VALIDATION_ROWS = 2000  # for selecting the plan and measuring accuracy


class Moved(FrozenModel):
    """A value x of the source reads `scale` times x plus `offset` at the target."""

    feature: str
    scale: float
    offset: float


class TransferReport(FrozenModel):
    rows: int
    moved: list[Moved]
    unmovable: list[str] = Field(description="Features with no recorded mean and deviation")
    learned: str | None = Field(description="How it learned from the rows; null if nothing helped")
    rules_before: int
    rules_after: int
    difference: float = Field(description="Between the two rule graphs, from 0 to 1")
    tested_rows: int = Field(description="Each was answered by a transfer that had not seen it")
    accuracy_before: float
    accuracy_after: float


def compute_level_frequencies(terms: AnyArray, class_counts: Float64Array) -> LevelFrequencies:
    """Return the frequencies of each feature's terms, followed by those of the classes.

    `terms` is (rule_count, feature_count) and `class_counts` is (rule_count, class_count).
    """
    frequencies = class_counts.sum(axis=1)
    levels = [np.bincount(column, frequencies).astype(np.float64) for column in terms.T]
    return [*levels, class_counts.sum(axis=0)]


def compute_graph_difference(first: LevelFrequencies, second: LevelFrequencies) -> float:
    """Return the difference between two rule graphs (Definition 3; see docs/methods-complex.md).

    It is 0 if they use each label equally often, and 1 if they share no label.
    """
    level_differences = []
    for first_level, second_level in zip(first, second, strict=True):
        differences = np.zeros(max(len(first_level), len(second_level)))
        differences[: len(first_level)] += first_level
        differences[: len(second_level)] -= second_level
        total_frequency = first_level.sum() + second_level.sum()
        level_differences.append(abs(differences).sum() / (total_frequency or 1.0))
    return float(np.mean(level_differences))


def transfer_model(
    changes: Sequence[Change], target: LabeledBatch, progress: Callable[[str], object] = str
) -> tuple[Model, TransferReport]:
    """Build a model from `changes` and adapt it to `target`, which must be encoded for it."""
    row_count = len(target.class_indices)
    if not MIN_TRANSFER_ROWS <= row_count <= MAX_TRANSFER_ROWS:
        raise InputError(
            f"a transfer takes from {MIN_TRANSFER_ROWS} to {MAX_TRANSFER_ROWS:,} labelled rows, "
            f"not {row_count:,}"
        )
    source = SourceModel(changes)
    target = target.select_rows(np.random.default_rng(0).permutation(row_count))
    validation_batch = target.select_rows(slice(_MAX_VALIDATION_ROWS))
    progress("Adapting")
    plan = source.select_plan(validation_batch)
    model = source.apply_plan(plan, target)
    progress("Measuring on held-out rows")
    is_correct = compute_out_of_fold_mask(
        lambda examples: source.apply_plan(source.select_plan(examples), examples), validation_batch
    )

    if plan.strategy and plan.strategy is source.adapter.retrain_strategy:
        difference = 1.0  # the graphs share no label
    else:
        # New categories renumber a rule base's groups, so both graphs need the same manifest.
        source_model = source.build_with_manifest(model.manifest)
        difference = compute_graph_difference(
            source.adapter.get_level_frequencies(source_model),
            source.adapter.get_level_frequencies(model),
        )
    first_change, *other_changes = model.iter_changes()
    first_change = replace(first_change, manifest=_remove_holdout_summary(model.manifest))
    model = build_model([first_change, *other_changes])
    store_distributions(model, sample_rows(select_model_columns(model, target), target.weights))
    features = source.manifest.features
    return model, TransferReport(
        rows=row_count,
        moved=[
            Moved(feature=features[feature_index].name, scale=shift.scale, offset=shift.offset)
            for feature_index, shift in sorted(plan.shifts.items())
        ],
        unmovable=[
            feature.name
            for feature in features
            if isinstance(feature, ContinuousFeature) and not feature.moments
        ],
        learned=plan.strategy.name if plan.strategy else None,
        rules_before=source.model.get_size_stats()["rules"],
        rules_after=model.get_size_stats()["rules"],
        difference=difference,
        tested_rows=len(is_correct),
        accuracy_before=compute_correct_mask(source.model, validation_batch).mean(),
        accuracy_after=is_correct.mean(),
    )


def _remove_holdout_summary(manifest: Manifest) -> Manifest:
    """Return `manifest` without its held-out scores, which apply only to the source domain."""
    if "held_out" not in manifest.training_info:
        return manifest
    training_info = manifest.training_info.copy()
    del training_info["held_out"]
    return manifest.copy_with(settings=manifest.settings | {"learning": training_info})
