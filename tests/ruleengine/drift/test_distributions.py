"""What training stores, and how served rows score against it."""

import io
from pkgutil import resolve_name

import numpy as np
import polars as pl
import pytest

from ruleengine import AdditiveClassifier, ChiClassifier
from ruleengine.core.persistence import read_model
from ruleengine.core.registry import METHODS
from ruleengine.drift.bins import Distributions, RowBinner
from ruleengine.drift.comparison import DriftComparison
from ruleengine.drift.stored import read_distributions
from ruleengine.mapreduce.partitioning import LabeledReadOptions
from ruleengine.mapreduce.training import JobConfig, train_in_chunks
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame
from tests.support.datasets import generate_mixed_data, make_grid_classifier, serialize_estimator


def generate_hard_table(row_count, seed):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "normal": rng.normal(size=row_count),
            "heavy_tailed": rng.pareto(1.5, row_count),
            "zero_inflated": rng.lognormal(8, 1, row_count) * (rng.random(row_count) < 0.05),
            "few_values": rng.choice([0.1, 1.1, 2.1, 3.1], row_count, p=[0.01, 0.33, 0.33, 0.33]),
            "mostly_missing": np.where(rng.random(row_count) < 0.6, np.nan, rng.random(row_count)),
            "merchant": [f"m{value}" for value in rng.zipf(1.2, row_count) % 5000],
        },
        nan_to_null=True,
    )


def compare_table(model, X):
    reference = read_distributions(model.manifest)
    rows = encode_frame(as_frame(X), model.manifest)
    (counts,) = RowBinner(reference.layout, model.manifest).count_rows(
        rows, model.classify_rows(rows, novel=True), np.arange(len(rows)), len(rows)
    )
    current = Distributions(reference.layout, counts, len(rows))
    return DriftComparison(model.manifest, model.compute_feature_importances(), reference, current)


def list_drifted_names(model, X):
    is_drifted = compare_table(model, X).is_drifted[:-1]
    return np.array(model.manifest.feature_names)[is_drifted].tolist()


def fit_additive(X, y, sample_weight=None, **parameters):
    return AdditiveClassifier(max_conditions=1, **parameters).fit(X, y, sample_weight).model_


@pytest.fixture(scope="module")
def hard_model():
    X = generate_hard_table(3000, 0)
    return fit_additive(X, X["normal"] > 0)


@pytest.mark.parametrize("method", list(METHODS))
def test_every_method_stores_the_counts_of_its_rows(method):
    X, y = generate_mixed_data(300)
    estimator = resolve_name(METHODS[method].estimator)().fit(X, y)
    model = read_model(io.BytesIO(serialize_estimator(estimator)))
    comparison = compare_table(model, X)
    assert (comparison.reference.counts == comparison.current.counts).all()
    column = model.manifest.feature_names.index("colour")
    comparison = compare_table(model, X.with_columns(colour=pl.lit("violet")))
    assert comparison.get_unseen_fraction(comparison.current, column) == 1


@pytest.mark.parametrize("training_rows", [30, 200, 3000])
def test_sampling_noise_is_not_drift(training_rows):
    X = generate_hard_table(training_rows, 1)
    model = fit_additive(X, X["normal"] > 0)
    for seed, row_count in enumerate([100, 300, 2000] * 5, 2):
        assert compare_table(model, generate_hard_table(row_count, seed)).status == "stable"


@pytest.mark.parametrize("sign", [1, -1])
def test_half_deviation_shift_is_named(hard_model, sign):
    X = generate_hard_table(2000, 1)
    for name in X.columns[:-1]:
        shifted = X.with_columns(pl.col(name) + sign * X[name].std() / 2)
        assert list_drifted_names(hard_model, shifted) == [name]


def test_missing_and_unseen_values_are_drift_but_float32_is_not(hard_model):
    X = generate_hard_table(2000, 1)
    assert not list_drifted_names(hard_model, X.cast({pl.Float64: pl.Float32}))
    for column in (
        pl.when(pl.int_range(pl.len()) % 10 > 0).then("normal").alias("normal"),
        pl.lit(None, pl.Float64).alias("heavy_tailed"),
        pl.col("merchant") + "-new",
    ):
        assert list_drifted_names(hard_model, X.with_columns(column)) == [column.meta.output_name()]


def test_constant_feature_drifts_when_it_changes():
    X = np.c_[np.linspace(0, 1, 200), np.full(200, 7.5)]
    model = make_grid_classifier().fit(X, X[:, 0] > 0.5).model_
    assert list_drifted_names(model, X) == []
    assert list_drifted_names(model, X + np.array([0, 0.1])) == ["x1"]


def test_later_dates_are_not_drift():
    days = pl.date_range(pl.date(2024, 1, 1), pl.date(2025, 1, 1), eager=True).alias("created")
    model = fit_additive(days.to_frame(), days.dt.month() > 6)
    assert not list_drifted_names(model, days[:120].dt.offset_by("2y").to_frame())


@pytest.mark.parametrize(("weight", "row_count"), [(3, 2000), (0.3, 800), (3000, 10_000)])
def test_row_weights_count_and_class_weights_do_not(weight, row_count):
    X = generate_hard_table(1000, 0).select("normal")
    y = (X["normal"] > 0).to_numpy()
    model = fit_additive(X, y, np.where(y, weight, weight / 3), class_weight={False: 10})
    comparison = compare_table(model, pl.concat([X, X.filter(y), X.filter(y)]))
    assert comparison.scores.scores.max() < 0.005
    assert comparison.reference.row_count == pytest.approx(row_count, rel=0.05)


def test_mapreduce_corrects_for_its_stratified_sample(tmp_path):
    X = generate_hard_table(20_000, 0).select("normal", "heavy_tailed")
    X.with_columns(rare=pl.col("normal") > 2).write_csv(path := tmp_path / "rows.csv")
    config = JobConfig(map_count=2, sample_rows=2000)
    result = train_in_chunks(make_grid_classifier(), [path], LabeledReadOptions("rare"), config)
    assert compare_table(result.model, X).scores.scores.max() < 0.02


def test_transfer_stores_the_distributions_of_its_target():
    X = generate_hard_table(600, 0).select("normal")
    target = X + 5
    source = ChiClassifier().fit(X, X["normal"] > 0)
    estimator = source.transfer(target, target["normal"] > 5)
    assert list_drifted_names(estimator.model_, target) == []
    assert list_drifted_names(estimator.model_, X) == ["normal"]


@pytest.mark.parametrize("edit", [{"rows": 0}, {"points": [[1]]}, {"counts": "text"}])
def test_invalid_distributions_are_ignored(hard_model, edit):
    manifest = hard_model.manifest
    learning = {"distributions": manifest.training_info["distributions"] | edit}
    assert read_distributions(manifest.copy_with(settings={"learning": learning})) is None


def test_rescaled_column_of_mostly_zeros_is_named(hard_model):
    X = generate_hard_table(2000, 1)
    assert list_drifted_names(hard_model, X.with_columns(X["zero_inflated"] / 3)) == [
        "zero_inflated"
    ]
