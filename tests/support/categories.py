"""Models of every kind with a feature of many categories, and streams of identifiers for them."""

import io
import json
from dataclasses import replace

import numpy as np
import polars as pl

from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from ruleengine.core.persistence import build_model, iter_model_bytes, read_model

MODEL_KINDS = ["json", "chi", "compact", "additive", "complex", "hamming"]
TRAINED_COUNT = 20
ENCODINGS = {
    "text": lambda number: f"user-{number}",
    "digits": lambda number: f"{number * 7919 % 10_000_019:08}",
    "integer": lambda number: number * 7919 % 10_000_019,
    "fraction": lambda number: number * 7919 % 1_000_003 + 0.5,
}


def generate_examples(numbers, encoding="text", seed=0):
    """Return a `/learn` example for each identifier. The class depends mostly on `load`."""
    rng = np.random.default_rng(seed)
    loads = rng.uniform(0, 10, len(numbers)).round(3)
    is_alert = loads + rng.normal(0, 1, len(numbers)) + np.asarray(numbers) % 2 * 4 > 7
    return [
        {
            "features": {"load": load, "user": ENCODINGS[encoding](number)},
            "class": "alert" if alert else "ok",
        }
        for number, load, alert in zip(numbers, loads.tolist(), is_alert, strict=True)
    ]


def split_examples(examples):
    frame = pl.DataFrame([example["features"] for example in examples])
    return frame, [example["class"] for example in examples]


def make_rule_base(encoding="text", category_count=TRAINED_COUNT, **settings):
    categories = list(map(ENCODINGS[encoding], range(category_count)))
    return settings | {
        "features": [
            {"name": "load", "labels": {"low": 0, "medium": 5, "high": 10}},
            {"name": "user", "categories": categories},
        ],
        "classes": ["ok", "alert"],
        "rules": [{"if": {"load": "high", "user": categories[:2]}, "then": "alert"}],
    }


def fit_estimator(kind, encoding="text", numbers=(*range(TRAINED_COUNT),) * 30, **parameters):
    estimator_class = {
        "additive": AdditiveClassifier,
        "chi": ChiClassifier,
        "compact": CompactClassifier,
        "complex": ComplexFuzzyClassifier,
        "hamming": HammingClassifier,
    }[kind]
    examples = generate_examples(numbers, encoding)
    return estimator_class(categorical=["user"], **parameters).fit(*split_examples(examples))


def serialize_model(model):
    return b"".join(iter_model_bytes(model))


def load_online_model(content):
    return read_model(io.BytesIO(content)).to_online_model()


def make_model_file(kind, encoding="text", **parameters):
    """Return the upload of a model with `TRAINED_COUNT` categories of `user`."""
    if kind == "json":
        return json.dumps(make_rule_base(encoding, **parameters)).encode()
    return serialize_model(fit_estimator(kind, encoding, **parameters).model_)


def declare_categories(content, category_count, encoding="text"):
    """Return the file of the same model with `category_count` categories, which no rule names."""
    first_change, *changes = read_model(io.BytesIO(content)).iter_changes()
    load, user = first_change.manifest.features
    numbers = range(len(user.categories), category_count)
    user = user.copy_with(categories=(*user.categories, *map(ENCODINGS[encoding], numbers)))
    manifest = first_change.manifest.copy_with(features=(load, user))
    return serialize_model(build_model([replace(first_change, manifest=manifest), *changes]))
