"""Checks the kernel that encodes a rule base's explanations against `explain_rows`."""

import numpy as np
import polars as pl
import pytest
from msgspec.json import Encoder

from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame
from ruleengine.rules.explanation import RuleExplainer
from tests.support.datasets import (
    CHI_FAMILIES,
    fit_chi_family,
    load_json_classifier,
    make_alarm_rule_base,
)


def make_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pl.DataFrame(
        {
            'size "cm"': np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "city": [f"città {index}" for index in rng.zipf(1.3, row_count) % 400],
            "day": np.datetime64("2020-01-01") + rng.integers(900, size=row_count),
            "rooms": rng.choice([1.0, 2.0, 4.0], row_count) + 0.3 * seed,  # new values are rounded
            **{f"x{index}": rng.normal(size=row_count) for index in range(8)},
        }
    )
    score = frame["x0"] + frame['size "cm"'].fill_nan(1) + frame["city"].str.len_chars() % 2
    score += frame["rooms"] / 2 - 1
    return frame, np.digitize(score.to_numpy() + rng.normal(size=row_count) / 2, [0, 1.5])


def assert_encoding_equals_reference(model, rows):
    batch = model.classify_rows(rows, probabilities=True, novel=True)
    for redact in (False, True):
        for reason_count in (0, 2, 99):
            expected = Encoder().encode_lines(model.explain_rows(rows, batch, redact, reason_count))
            assert model.encode_explanations(rows, batch, redact, reason_count) == expected


@pytest.mark.parametrize("family", CHI_FAMILIES)
def test_encoding_equals_reference(family, monkeypatch):
    X, y = make_frame(1500, seed=0)
    estimator = fit_chi_family(family, X, y)
    new_rows = make_frame(600, seed=1)[0].with_columns(
        pl.when(pl.int_range(600) % period > 0).then(name).alias(name)  # these values are imputed
        for name, period in (("x0", 3), ("x1", 5), ("city", 7), ("day", 11))
    )
    frame = as_frame(pl.concat([X[:600], new_rows]))
    rows = encode_frame(frame, estimator.model_.manifest)
    assert_encoding_equals_reference(estimator.model_, rows)

    reference_row_counts = []
    explain_rows = RuleExplainer.explain_rows

    def count_rows(self, rows, *args):
        reference_row_counts.append(len(rows))
        return explain_rows(self, rows, *args)

    monkeypatch.setattr(RuleExplainer, "explain_rows", count_rows)
    text = estimator.model_.encode_explanations(rows, estimator.model_.classify_rows(rows), True, 4)
    assert b'"assumed":' in text
    assert b'"unknown":' in text
    assert b'"failed":' in text or family != "grid"
    assert sum(reference_row_counts) < len(rows) / 10


@pytest.mark.parametrize("rule_count", [0, 1])
def test_rows_without_a_learned_rule_equal_reference(rule_count):
    document = make_alarm_rule_base()
    document["rules"] = document["rules"][:rule_count]
    rows = np.array([[9.0, 0], [np.nan, np.nan], [np.inf, 1], [0, 1]])
    assert_encoding_equals_reference(load_json_classifier(document).model_, rows)
