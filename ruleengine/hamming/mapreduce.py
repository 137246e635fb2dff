"""The map and reduce steps that train a Hamming model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model
from ruleengine.hamming.binarizer import Binarizer, aggregate_records
from ruleengine.hamming.model import HammingModel
from ruleengine.hamming.settings import HammingSettings
from ruleengine.mapreduce.executors import tree_reduce
from ruleengine.mapreduce.job import DatasetReader, MapReduceJob
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.utils.typing import Float64Array, Int64Array

type _Records = tuple[Int64Array, Float64Array]  # the distinct keys and their class counts


@dataclass(frozen=True)
class HammingMapReduceJob:
    """Implements `MapReduceJob` by summing the class counts of equal keys."""

    manifest: Manifest
    settings: HammingSettings
    requires_known_terms = False

    def _aggregate_records(
        self, keys: Int64Array, class_indices: Int64Array, weights: Float64Array
    ) -> _Records:
        return aggregate_records(
            keys, class_indices, weights, self.settings.bit_count, len(self.manifest.classes)
        )

    def create_mapper(self) -> Callable[[DatasetReader], _Records]:
        binarizer = Binarizer(self.manifest, self.settings.conditions, self.settings.tallies)

        def map_dataset(dataset: Dataset) -> _Records:
            keys = binarizer.transform_rows(dataset.rows)
            return self._aggregate_records(keys, dataset.class_indices, dataset.weights)

        def map_partition(read_datasets: DatasetReader) -> _Records:
            return tree_reduce(map(map_dataset, read_datasets()), self.merge_results)

        return map_partition

    def merge_results(self, results: list[_Records]) -> _Records:
        keys, counts = map(np.concatenate, zip(*results, strict=True))
        record_indices, class_indices = counts.nonzero()
        weights = counts[record_indices, class_indices]
        return self._aggregate_records(keys[record_indices], class_indices, weights)

    def build_model(self, run_pass: Callable[[MapReduceJob], Any]) -> Model:
        keys, counts = run_pass(self)
        return HammingModel(self.manifest, keys.copy(), counts.copy()).prune_records()
