"""MapReduce training on files or a Dask frame.

1. A first pass draws a sample of the data.
2. The learner selects its settings by fitting the sample, and returns a `MapReduceJob`.
3. The job builds the model in one or more map and reduce passes over all rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, get_args

import polars as pl
lazy import pandas as pd  # optional

from ruleengine.core.learner import Learner, ProgressCallback
from ruleengine.core.model import Model
from ruleengine.drift.training import ReferenceSample, sample_table, store_distributions
from ruleengine.io.training_data import TableSummary, summarize_table
from ruleengine.mapreduce.executors import tree_reduce
from ruleengine.mapreduce.job import FusionMode, MapReduceContext, MapReduceJob
from ruleengine.mapreduce.partitioning import (
    LabeledReadOptions,
    MapTask,
    MapTaskReader,
    assign_map_tasks,
    split_evenly,
    split_into_chunks,
)
from ruleengine.mapreduce.sampling import (
    DEFAULT_SAMPLE_ROWS,
    SampleResult,
    StratifiedSampler,
    build_sample_table,
    merge_sample_results,
)
from ruleengine.mapreduce.scheduler import open_executor
from ruleengine.model_selection.diagnostics import Diagnostics, diagnose_training
from ruleengine.preprocessing.containers import as_frame, is_dask_frame, make_default_names
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.typing import AnyArray

_TASKS_PER_CORE = 4
_MAX_MAP_COUNT = 100_000
_TARGET_COLUMN = "(class)"
_WEIGHT_COLUMN = "(weight)"


class JobConfig(NamedTuple):
    scheduler: Any = None  # as for `open_executor`
    map_count: int | None = None
    fusion: FusionMode = "exact"
    sample_rows: int = DEFAULT_SAMPLE_ROWS

    def validate_for_learner(self, learner: Learner) -> None:
        if not learner.fusion_modes:
            raise InputError(
                "method does not support MapReduce: it needs all of its rows in memory", "method"
            )
        if self.fusion not in get_args(FusionMode.__value__):
            raise InputError(
                f"fusion must be exact, average or max, not {format_value(self.fusion)}"
            )
        if self.fusion not in learner.fusion_modes:
            raise InputError(f"the fusion {self.fusion} is only for Chi's learner", "fusion")
        if self.map_count is not None and self.map_count not in range(1, _MAX_MAP_COUNT + 1):
            raise InputError(
                f"maps must be an integer from 1 to {_MAX_MAP_COUNT:,}, "
                f"not {format_value(self.map_count)}",
                "maps",
            )
        if self.sample_rows < 1:
            raise InputError(f"sample_rows must be positive, not {self.sample_rows}", "sample_rows")


class TrainingPlan(NamedTuple):
    """The result of fitting the sample."""

    job: MapReduceJob
    chunk_row_counts: list[int]
    sample_summary: TableSummary
    has_frequency_weights: bool
    diagnostics: Diagnostics | None
    reference_sample: ReferenceSample


class MapReduceResult(NamedTuple):
    model: Model
    row_count: int
    sample_summary: TableSummary
    diagnostics: Diagnostics | None  # of the sample, if an estimate was requested


@dataclass(frozen=True)
class SampleFitter:
    """Creates the `TrainingPlan`. It runs on a worker, so the client gets little of the sample."""

    learner: Learner
    options: LabeledReadOptions
    categorical: list[str]
    exclude: list[str]
    fusion: FusionMode
    collect_diagnostics: bool
    estimate: bool

    def __call__(self, sample: SampleResult) -> TrainingPlan:
        data = build_sample_table(sample, self.options, self.categorical, self.exclude)

        def fit_sample(learner: Learner, *, estimate: bool, keep_identifiers: bool) -> Model:
            features = data.features
            drops_identifiers = (
                features.width > len(sample.identifier_columns) and not keep_identifiers
            )
            if drops_identifiers and not sample.is_complete:
                # Sampled identifiers are too sparse to be detected, so make them consecutive.
                identifier_names = sample.identifier_columns & set(features.columns)
                features = features.with_columns(pl.row_index(name) for name in identifier_names)
            return data._replace(features=features).fit_model(learner, estimate)

        learner = data.configure_learner(self.learner)
        context = MapReduceContext(
            fit_sample, sample.is_complete, self.estimate, self.fusion, self.collect_diagnostics
        )
        job = learner.create_mapreduce_job(context)
        return TrainingPlan(
            job,
            [chunk_sample.chunk_row_count for chunk_sample in sample.chunk_samples],
            summarize_table(data),
            sample.has_frequency_weights,
            diagnose_training(data, job.manifest, learner) if self.estimate else None,
            sample_table(job.manifest, data.features, data.weights),
        )


@dataclass(frozen=True)
class _MapTaskRunner:
    """Runs a batch of consecutive map tasks with one mapper, and merges their results."""

    job: MapReduceJob
    options: LabeledReadOptions
    has_frequency_weights: bool

    def __call__(self, map_tasks: list[MapTask]) -> Any:
        job = self.job
        reader = MapTaskReader(
            job.manifest, self.options, job.requires_known_terms, self.has_frequency_weights
        )
        mapper = job.create_mapper()
        results = (mapper(partial(reader.iter_datasets, task)) for task in map_tasks)
        return tree_reduce(results, job.merge_results)


def resolve_column_names(
    learner: Learner, parameter: str, column_names: list[str] | None
) -> list[str]:
    """Return the learner's `parameter`, which lists columns, as names.

    Indices need `column_names`, which are known only for a Dask frame.
    """
    names = []
    for column in learner.get_parameters().get(parameter) or []:
        if isinstance(column, str):
            names.append(column)
        elif column_names and -len(column_names) <= column < len(column_names):
            names.append(column_names[column])
        else:
            raise InputError(
                f"{parameter} lists {format_value(column)}; give the names of columns", parameter
            )
    return names


def train_in_chunks(
    learner: Learner,
    data: Any,
    options: LabeledReadOptions,
    config: JobConfig,
    estimate: bool = False,
    progress: ProgressCallback = str,
) -> MapReduceResult:
    """Train a model on `data`, which is a Dask frame or one or more file paths."""
    config.validate_for_learner(learner)
    is_frame = is_dask_frame(data)
    target_columns = options.to_read_options().columns
    input_names = None
    if is_frame:
        input_names = [name for name in data.columns if name not in target_columns]
    categorical = resolve_column_names(learner, "categorical", input_names)
    exclude = resolve_column_names(learner, "exclude", input_names)
    # Diagnostics are collected only if the caller asked for MapReduce explicitly.
    collect_diagnostics = is_frame or config != JobConfig(sample_rows=config.sample_rows)

    with open_executor(config.scheduler, is_frame) as executor:
        progress("Cutting the data into parts")
        chunk_infos = split_into_chunks(
            data, options.to_read_options(categorical), executor, options.chunk_bytes
        )
        chunks = [info.chunk for info in chunk_infos]
        max_row_count = sum(info.max_rows for info in chunk_infos)

        progress("Choosing the settings on a sample")
        sampler = StratifiedSampler(
            options, categorical, exclude, max_row_count, len(chunks), config.sample_rows
        )
        unfitted_learner = learner.with_parameters()  # an estimator may hold a fitted model
        fitter = SampleFitter(
            unfitted_learner,
            options,
            categorical,
            exclude,
            config.fusion,
            collect_diagnostics,
            estimate,
        )
        plan: TrainingPlan = executor.map_reduce(
            sampler, list(enumerate(chunks)), merge_sample_results, fitter
        )
        row_count = sum(plan.chunk_row_counts)

        batch_count = _TASKS_PER_CORE * executor.core_count
        default_map_count = len(chunks)
        if config.fusion == "exact":
            # Round up to a multiple of `batch_count`, so that the batches have equal sizes.
            default_map_count = -(-len(chunks) // batch_count) * batch_count
        map_count = int(config.map_count or default_map_count)
        map_tasks = assign_map_tasks(chunks, plan.chunk_row_counts, map_count)
        if is_frame:
            # A batch holds all of its partitions in memory, whereas it reads file chunks in turn.
            batch_count = max(batch_count, len(chunks))
        batch_ranges = split_evenly(len(map_tasks), batch_count)

        def run_pass(job: MapReduceJob) -> Any:
            progress(f"Learning from {row_count:,} rows in {len(map_tasks):,} maps")
            batches = [map_tasks[start:stop] for start, stop in batch_ranges]
            runner = _MapTaskRunner(job, options, plan.has_frequency_weights)
            return executor.map_reduce(runner, batches, job.merge_results)

        model = store_distributions(plan.job.build_model(run_pass), plan.reference_sample)
    return MapReduceResult(
        model,
        row_count - plan.sample_summary.unlabeled_count,
        plan.sample_summary,
        plan.diagnostics,
    )


def fit_dask_frame(
    learner: Learner, X: Any, y: Any, sample_weight: Any, estimate: bool, progress: ProgressCallback
) -> Model:
    """Train a model on the arguments of an estimator's `fit`, where `X` is a Dask frame."""
    extra_columns = {_TARGET_COLUMN: y}
    weight_column = None
    if sample_weight is not None:
        weight_column = _WEIGHT_COLUMN
        extra_columns[weight_column] = sample_weight
    if not all(map(is_dask_frame, extra_columns.values())):
        raise InputError("with a Dask frame, y and sample_weight must be Dask series of its rows")
    empty_frame = as_frame(X._meta)
    names = empty_frame.names or make_default_names(len(X.columns))
    X = X.copy()
    X.columns = names
    categorical = resolve_column_names(learner, "categorical", names)
    categorical += [names[index] for index in empty_frame.categorical_indices]
    learner = learner.with_parameters(categorical=list(dict.fromkeys(categorical)) or None)
    options = LabeledReadOptions(_TARGET_COLUMN, weight_column=weight_column)
    frame = X.assign(**extra_columns)
    return train_in_chunks(learner, frame, options, JobConfig(), estimate, progress).model


def _predict_partition(predict: Callable[[Any], AnyArray], dtype: Any, partition: Any) -> Any:
    predictions: Any = predict(partition) if len(partition) else []
    return pd.Series(predictions, partition.index, dtype, "class")


def predict_dask_frame(predict: Callable[[Any], AnyArray], X: Any, dtype: Any) -> Any:
    """Return a lazy Dask series that applies `predict` to each partition of `X`."""
    return X.map_partitions(partial(_predict_partition, predict, dtype), meta=("class", dtype))
