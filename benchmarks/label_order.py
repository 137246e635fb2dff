"""The effect of class-sorted streams, concept drift and single outliers on a default model."""

import pickle
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from benchmarks.common import read_dataset
from ruleengine import ChiClassifier
from ruleengine.estimators.online import OnlineClassifier
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import get_feature_columns
from ruleengine.preprocessing.schema_extension import encode_examples

DATASET_NAMES = ["adult", "bank_marketing", "magic", "letter", "penbased"]
MAX_ROWS = 27_000
DRIFT_ROW_COUNT = 5000
OUTLIER_ROW_COUNT = 10
REQUEST_SIZES = (None, 1, 100, 10_000)  # None learns in place, as `partial_fit` does
MAX_SORTED_LOSS = 1.0  # percentage points
MAX_DRIFT_LOSS = 3.0
MAX_CHANGED_PERCENT = 0.5  # of the test predictions, after learning one outlier


def predict_after_learning(
    pickled_estimator: bytes,
    examples: pl.DataFrame,
    test: pl.DataFrame,
    request_size: int | None = None,
) -> np.ndarray:
    """Unpickle the model, learn `examples` in requests of `request_size`, and predict `test`."""
    estimator = pickle.loads(pickled_estimator)
    model = estimator.model_.to_online_model()
    columns = get_feature_columns(as_frame(examples.drop("class")), model.manifest)
    batch = encode_examples(model.manifest, columns, examples["class"].to_numpy())
    if request_size is None:
        model.learn_in_place(batch, return_predictions=False)
    else:
        for offset in range(0, len(examples), request_size):
            request = batch.select_rows(slice(offset, offset + request_size))
            update = model.compute_update(request._replace(manifest=model.manifest))
            apply_change = model.prepare_change(update.change)
            apply_change()
    return estimator.from_model(model).predict(test.drop("class"))


def measure_accuracies(
    pickled_estimator: bytes, examples: pl.DataFrame, test: pl.DataFrame
) -> np.ndarray:
    """Return the accuracy in percent for each of `REQUEST_SIZES`."""
    predictions = [
        predict_after_learning(pickled_estimator, examples, test, size) for size in REQUEST_SIZES
    ]
    return 100 * np.mean(np.array(predictions) == test["class"].to_numpy(), axis=1)


def generate_outliers(stream: pl.DataFrame, feature_names: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Yield rows with a new class, a wrong class, or a wrong class and one anomalous value."""
    for row in stream.drop_nulls().head(OUTLIER_ROW_COUNT).iter_slices(1):
        yield row.with_columns(pl.lit("unseen").alias("class"))
        other_class = stream["class"].filter(stream["class"] != row["class"][0])[0]
        mislabeled_row = row.with_columns(pl.lit(other_class).alias("class"))
        yield mislabeled_row
        for name in feature_names:
            value = pl.col(name) * 100.0 if row[name].dtype.is_numeric() else pl.lit("unseen")
            yield mislabeled_row.with_columns(value.alias(name))


def generate_sorted_streams(stream: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield `stream` sorted by class: globally in both directions, then within batches."""
    for descending in (False, True):
        yield stream.sort("class", descending=descending, maintain_order=True)
    for batch_size in (1000, 100):
        batches = stream.iter_slices(batch_size)
        yield pl.concat(batch.sort("class", maintain_order=True) for batch in batches)


def fit_estimator(estimator_class: type[OnlineClassifier], table: pl.DataFrame) -> OnlineClassifier:
    return estimator_class().fit(table.drop("class"), table["class"].to_numpy())


def measure_drift_loss(
    pickled_estimator: bytes, stream: pl.DataFrame, test: pl.DataFrame, new_class: pl.Expr
) -> float:
    """Relabel the rows with `new_class`, and return the accuracy loss relative to retraining."""
    stream = stream[:DRIFT_ROW_COUNT].with_columns(new_class.alias("class"))
    test = test.with_columns(new_class.alias("class"))
    retrained = fit_estimator(type(pickle.loads(pickled_estimator)), stream)
    retrained_accuracy = 100 * retrained.score(test.drop("class"), test["class"])
    return retrained_accuracy - measure_accuracies(pickled_estimator, stream, test).min()


def split_dataset(name: str) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return shuffled rows for training, for the stream and for the test."""
    table = read_dataset(name).sample(fraction=1, shuffle=True, seed=0).head(MAX_ROWS)
    table = table.with_columns(pl.format("class {}", "class").alias("class"))
    train_end = len(table) * 12 // 27
    stream_end = len(table) * 22 // 27
    return table[:train_end], table[train_end:stream_end], table[stream_end:]


def evaluate_dataset(name: str, estimator_class: type[OnlineClassifier]) -> bool:
    train, stream, test = split_dataset(name)
    table = pl.concat([train, stream, test])
    estimator = fit_estimator(estimator_class, train)
    manifest = estimator.model_.manifest
    pickled_estimator = pickle.dumps(estimator)
    initial_predictions = estimator.predict(test.drop("class"))

    shuffled_accuracies = measure_accuracies(pickled_estimator, stream, test)
    sorted_loss = max(
        (shuffled_accuracies - measure_accuracies(pickled_estimator, sorted_stream, test)).max()
        for sorted_stream in generate_sorted_streams(stream)
    )

    classes = table["class"].unique().sort().to_list()
    permuted_class = pl.col("class").replace(classes, classes[1:] + classes[:1])
    split_column = next(
        column for column in manifest.feature_names if table[column].dtype.is_numeric()
    )
    is_in_region = pl.col(split_column) > table[split_column].median()
    regional_class = pl.when(is_in_region).then(permuted_class).otherwise("class")
    drift_loss = measure_drift_loss(pickled_estimator, stream, test, permuted_class)
    regional_loss = measure_drift_loss(pickled_estimator, stream, test, regional_class)

    changed_percent = max(
        100
        * np.mean(predict_after_learning(pickled_estimator, outlier, test) != initial_predictions)
        for outlier in generate_outliers(stream, manifest.feature_names)
    )
    print(
        f"| {name} | {manifest.training_info.get('design')} | {shuffled_accuracies[0]:.1f} | "
        f"{sorted_loss:.1f} | {drift_loss:.1f} | {regional_loss:.1f} | {changed_percent:.2f} |",
        flush=True,
    )
    return (
        sorted_loss <= MAX_SORTED_LOSS
        and max(drift_loss, regional_loss) <= MAX_DRIFT_LOSS
        and changed_percent <= MAX_CHANGED_PERCENT
    )


def run_benchmark(estimator_class: type[OnlineClassifier], names: Sequence[str]) -> bool:
    print("| Data | Design | Shuffled, % | Sorted | Permuted | Regional | One example, % |")
    results = [evaluate_dataset(name, estimator_class) for name in names]
    return all(results)


if __name__ == "__main__":
    sys.exit(not run_benchmark(ChiClassifier, sys.argv[1:] or DATASET_NAMES))
