"""Small models and data that several tests use."""

import io
import json

import numpy as np
import polars as pl

from ruleengine import ChiClassifier
from ruleengine.chi.distillation import PruningObjective
from ruleengine.chi.search import CandidateBuilder, CandidateConfig
from ruleengine.core.changes import Change
from ruleengine.core.persistence import iter_model_bytes, read_model
from ruleengine.model_selection.split import shuffle_dataset
from ruleengine.preprocessing.dataset import prepare_training_data
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.rules.settings import RuleSettings
from ruleengine.rules.training.builder import RuleBaseBuilder

CHI_FAMILIES = ["ranges", "cells", "prototypes", "grid"]
NORTH_FEATURES = {"load": 9, "region": "north"}


def make_alarm_rule_base(then="alert"):
    """Return a JSON rule base that predicts `then` for NORTH_FEATURES."""
    return {
        "features": [
            {"name": "load", "labels": {"low": 0, "medium": 5, "high": 10}},
            {"name": "region", "categories": ["north", "south"]},
        ],
        "classes": ["ok", then],
        "rules": [
            {"if": {"load": "high", "region": "north"}, "then": then, "weight": 0.9},
            {"if": {"load": "low"}, "then": "ok", "weight": 0.8},
        ],
    }


def load_json_classifier(document):
    return ChiClassifier.from_model(read_model(io.BytesIO(json.dumps(document).encode())))


def serialize_estimator(estimator):
    return b"".join(iter_model_bytes(estimator.model_))


def generate_mixed_data(row_count, seed=0):
    """Return a frame with every type of column, and its classes."""
    rng = np.random.default_rng(seed)
    size = rng.normal(50, 20, row_count)
    colour = rng.choice(["red", "grün", 'say "blue"'], row_count)
    frame = pl.DataFrame(
        {
            "size": size,
            "count": rng.poisson(3, row_count),
            "gaps": pl.Series(np.where(rng.random(row_count) < 0.1, np.nan, size**2)).fill_nan(
                None
            ),
            "colour": colour,
            "flag": rng.random(row_count) < 0.5,
            "bit": rng.integers(0, 2, row_count),
        }
    )
    classes = np.where(
        size + rng.normal(0, 8, row_count) > 55, "big", np.where(colour == "red", "red", "other")
    )
    return frame, classes


def make_grid_classifier(labels=5, **settings):
    """Return a `ChiClassifier` with no automatic setting."""
    fixed_settings = {"partition": "quantile", "features": "all", "weights": "own-cell"}
    return ChiClassifier(labels, **fixed_settings | settings)


def fit_chi_family(family, X, y):
    """Fit a model of the given family, bypassing the automatic search."""
    base_manifest, dataset, class_weights, _ = prepare_training_data(
        X, y, None, None, ColumnOptions(), drop_columns=True
    )
    dataset = shuffle_dataset(dataset)
    candidate_builder = CandidateBuilder(
        base_manifest.features, dataset, False, PruningObjective(class_weights, False, None)
    )
    rule_base_builder = RuleBaseBuilder(base_manifest, RuleSettings(), class_weights, None)
    rule_set = candidate_builder.build_rule_set(CandidateConfig(family))
    return ChiClassifier.from_model(rule_base_builder.build_from_dataset(rule_set, dataset))


def fit_large_rule_base(row_count, seed=0):
    X = np.random.default_rng(seed).random((row_count, 12))
    return make_grid_classifier().fit(X, X[:, 0] > 0.5)


def generate_customer_table(row_count, seed=0):
    """Return a table sorted by class, with missing values, a rare category and a rare class."""
    rng = np.random.default_rng(seed)
    age, income, debt = rng.normal(size=(3, row_count)).round(4)
    region = rng.choice(["north", "south", "east"], row_count).astype(object)
    risk = age * income + debt / 2 + (region == "east") + rng.normal(size=row_count) / 3
    target = np.where(risk > 0.3, "bad", "good").astype(object)
    region[row_count // 2] = "island"
    target[np.argsort(debt)[-3:]] = "fraud"
    debt[rng.random(row_count) < 0.01] = np.nan
    columns = {"age": age, "income": income, "debt": debt, "region": list(region)}
    table = pl.DataFrame(columns | {"kind": list(target)}, nan_to_null=True)
    return table.sort("kind", maintain_order=True)


def dump_features_without_moments(manifest):
    """Return the features without the fields that MapReduce training only estimates."""
    return [
        feature.model_dump(exclude={"moments", "impute", "rare_counts"})
        for feature in manifest.features
    ]


def assert_same_entries(actual, expected):
    """Assert equal features, classes and codes, and values that are equal up to rounding."""
    actual_table = Change.concatenate_changes(list(actual.model_.iter_changes()))
    expected_table = Change.concatenate_changes(list(expected.model_.iter_changes()))
    assert dump_features_without_moments(actual_table.manifest) == dump_features_without_moments(
        expected_table.manifest
    )
    assert actual_table.manifest.classes == expected_table.manifest.classes
    assert actual_table.codes.to_list() == expected_table.codes.to_list()
    np.testing.assert_allclose(actual_table.values, expected_table.values, rtol=1e-9)
