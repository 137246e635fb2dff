"""Deterministic shuffling, and splits into training and holdout sets."""

import numpy as np

from ruleengine.jit.hashing import hash_rows
from ruleengine.preprocessing.dataset import Dataset, rank_within_class, subsample_stratified
from ruleengine.utils.typing import Int64Array, as_readonly

MIN_VALIDATION_ROWS = 30  # with fewer rows, a holdout score is uninformative
MAX_TRIAL_ROWS = 200_000

_MIN_DUPLICATE_TEST_ROWS = 100
_FREQUENT_ROW_FRACTION = 0.2  # of a class; a row with more copies cannot be held out as a unit
_OVERSAMPLING_THRESHOLD = 0.5  # the excess fraction of duplicated rows in an oversampled class

_MAX_HOLDOUT_ROWS = 10_000
_CROSS_VALIDATION_THRESHOLD = 3000  # up to this row count, a single holdout set is too small
_FOLD_COUNT = 3
_HOLDOUT_DIVISOR = 5


def shuffle_dataset(dataset: Dataset) -> Dataset:
    """Return the rows in a pseudorandom order that depends on their values, not on their order.

    Duplicate rows are merged and their weights summed, unless `has_natural_duplicates`. Otherwise
    held-out rows would leak into the training set, and validation would favor memorization.
    """
    dataset = dataset._replace(rows=np.ascontiguousarray(dataset.rows))
    hashes = hash_rows(as_readonly(dataset.rows).view(np.int64), as_readonly(dataset.class_indices))
    order = np.argsort(hashes)
    hashes = hashes[order]
    group_starts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]]))
    copy_counts = np.diff(group_starts, append=len(order))
    distinct_rows = order[group_starts]
    if has_natural_duplicates(copy_counts, dataset.class_indices[distinct_rows]):
        return dataset.select_rows(np.random.default_rng(0).permutation(order))
    return dataset.select_rows(distinct_rows)._replace(
        weights=np.add.reduceat(dataset.weights[order], group_starts),
        counts=np.add.reduceat(dataset.counts[order], group_starts),
        row_indices=np.minimum.reduceat(dataset.row_indices[order], group_starts),
    )


def has_natural_duplicates(copy_counts: Int64Array, class_indices: Int64Array) -> bool:
    """Return whether new rows can be expected to duplicate training rows.

    That is not so if the duplicates appear to result from oversampling or from concatenating a
    file with itself. Both arguments have one element per distinct row.
    """
    if copy_counts.sum() < _MIN_DUPLICATE_TEST_ROWS:
        return False
    if len(copy_counts) >= _MIN_DUPLICATE_TEST_ROWS and np.gcd.reduce(copy_counts) > 1:
        return False
    class_sizes = np.maximum(np.bincount(class_indices, copy_counts), 1)
    reference_sizes = np.maximum(class_sizes[class_indices], _MIN_DUPLICATE_TEST_ROWS)
    if (copy_counts > _FREQUENT_ROW_FRACTION * reference_sizes).any():
        return True
    # Oversampling does not duplicate the class with the most distinct rows.
    duplicated_counts = np.where(copy_counts > 1, copy_counts, 0)
    duplicated_fractions = np.bincount(class_indices, duplicated_counts) / class_sizes
    baseline_fraction = duplicated_fractions[np.bincount(class_indices).argmax()]
    return bool(duplicated_fractions.max() <= baseline_fraction + _OVERSAMPLING_THRESHOLD)


def split_dataset(
    dataset: Dataset, is_chronological: bool, max_training_rows: int = MAX_TRIAL_ROWS
) -> list[tuple[Dataset, Dataset]]:
    """Return the (training set, holdout set) pairs of a shuffled `dataset`.

    The splits are stratified. With `is_chronological`, each training set instead precedes its
    holdout set in the original row order.
    """
    dataset = subsample_stratified(dataset, max_training_rows + _MAX_HOLDOUT_ROWS)
    fold_count = _FOLD_COUNT if dataset.row_count <= _CROSS_VALIDATION_THRESHOLD else 1
    partition_count = max(_HOLDOUT_DIVISOR, dataset.row_count // _MAX_HOLDOUT_ROWS)
    if is_chronological:
        recency_ranks = (-dataset.row_indices).argsort().argsort()  # 0 for the newest row
        partitions = recency_ranks * partition_count // dataset.row_count
    else:
        positions = rank_within_class(dataset.class_indices) + dataset.class_indices
        partitions = positions % (fold_count if fold_count > 1 else partition_count)

    splits = []
    for fold in range(fold_count):
        is_training = partitions > fold if is_chronological else partitions != fold
        training_set = dataset.select_rows(np.flatnonzero(is_training))
        holdout_set = dataset.select_rows(np.flatnonzero(partitions == fold))
        splits.append((training_set, holdout_set))
    return splits
