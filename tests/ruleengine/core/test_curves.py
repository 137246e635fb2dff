"""Membership curves must match what the model computes."""

import math
from functools import cache

import numpy as np
import pytest

from ruleengine import (
    AdditiveClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
    InputError,
)
from ruleengine.complex.layout import make_membership_lookups
from ruleengine.core.features import ContinuousFeature
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame
from tests.support import reference
from tests.support.datasets import (
    CHI_FAMILIES,
    fit_chi_family,
    generate_mixed_data,
    load_json_classifier,
)

FRAME, CLASSES = generate_mixed_data(300)
TOLERANCE = 0.004  # a third of a pixel
ESTIMATORS = {
    "additive": AdditiveClassifier(),
    "compact": CompactClassifier(),
    "complex": ComplexFuzzyClassifier(),
    "hamming": HammingClassifier(1, bits=10),
}
EDGE_CASE_RULE_BASE = {
    "features": [
        {
            "name": "edges",
            "labels": {"a": [0, 1, 1], "b": [2, 2, 5], "c": [3, 3, 3], "d": [3, 8, 9]},
        },
        {"name": "bells", "labels": {"a": -1e6, "b": 0, "c": 1e-3, "d": 7}, "reach": 1.5},
        {"name": "huge", "labels": {"a": -1e300, "b": 1e300}},
        {"name": "alone", "labels": {"a": 4}},
    ]
}


@cache
def fit_model(name):
    if name in CHI_FAMILIES:
        return fit_chi_family(name, FRAME, CLASSES).model_
    return ESTIMATORS[name].fit(FRAME, CLASSES).model_


def interpolate_curve(curve, values):
    return np.interp(values, *np.transpose(curve.points))


def get_continuous_features(model):
    features = enumerate(model.manifest.features)
    continuous_features = {
        index: feature for index, feature in features if isinstance(feature, ContinuousFeature)
    }
    assert continuous_features
    return continuous_features


def make_probe_values(feature):
    """Return values between and beyond the peaks, the peaks, and their neighbours."""
    peaks = np.array([label.peak for label in feature.labels])
    ends = [min(feature.low, peaks[0]) - 3, *peaks, max(feature.high, peaks[-1]) + 3]
    steps = np.random.default_rng(0).uniform(0, len(ends) - 1, 60)
    sampled_peaks = peaks[:: 1 + len(peaks) // 8]
    return [
        *np.interp(steps, range(len(ends)), ends),
        *sampled_peaks,
        *sampled_peaks - 1e-9,
        *sampled_peaks + 1e-9,
    ]


@pytest.mark.parametrize("name", [*CHI_FAMILIES, "compact", "written"])
def test_label_curves_match_reference_memberships(name):
    model = (
        load_json_classifier(EDGE_CASE_RULE_BASE).model_ if name == "written" else fit_model(name)
    )
    for index, feature in get_continuous_features(model).items():
        curves = model.get_membership_curves([index])
        values = make_probe_values(feature)
        assert [curve.name for curve in curves] == [label.name for label in feature.labels]
        for term, curve in list(enumerate(curves, reference.FIRST_VALUE_TERM))[
            :: 1 + len(curves) // 8
        ]:
            expected = [
                float(reference.compute_membership(feature, term, value)) for value in values
            ]
            np.testing.assert_allclose(
                interpolate_curve(curve, values), expected, rtol=0, atol=TOLERANCE
            )


def test_complex_curves_match_amplitudes():
    model = fit_model("complex")
    row = encode_frame(as_frame(FRAME), model.manifest)[0].copy()
    for index, feature in get_continuous_features(model).items():
        curves = model.get_membership_curves([index])
        assert len(curves) == len(feature.labels)
        for row[index] in make_probe_values(feature):
            amplitude, _ = make_membership_lookups(model.layout, row)
            for term, curve in enumerate(curves, reference.FIRST_VALUE_TERM):
                assert interpolate_curve(curve, row[index]) == pytest.approx(
                    amplitude(index, term), abs=TOLERANCE
                )


def test_hamming_curves_match_predicates():
    model = fit_model("hamming")
    rows = encode_frame(as_frame(FRAME), model.manifest)[:40].copy()
    curves = model.get_membership_curves(range(rows.shape[1]))
    assert len(curves) > 2
    for row, curve in zip(rows, curves, strict=False):
        row[curve.feature_index] = curve.points[0][0]  # on the threshold
    for row, explanation in zip(
        rows, model.explain_rows(rows, model.classify_rows(rows)), strict=True
    ):
        for curve in (curve for curve in curves if not np.isnan(row[curve.feature_index])):
            assert explanation["neighbourhood"]["questions"][curve.name] == interpolate_curve(
                curve, row[curve.feature_index]
            )


@pytest.mark.parametrize("name", [*CHI_FAMILIES, "compact", "complex"])
def test_rule_curves_reproduce_text_and_matching(name):
    model = fit_model(name)
    rows = encode_frame(as_frame(FRAME.drop_nulls()), model.manifest)[:30]
    batch = model.classify_rows(rows)
    indices = range(rows.shape[1])
    checked_count = 0
    for row, prediction, explanation in zip(
        rows, batch.predictions, model.explain_rows(rows, batch), strict=True
    ):
        if prediction["covered"]:
            rule = explanation["rule"]
            curves = model.get_membership_curves(indices, rule["id"])
            antecedent = " AND ".join(curve.name for curve in curves) or "anything"
            assert rule["text"].startswith(f"IF {antecedent} THEN ")
            degrees = [
                interpolate_curve(curve, row[curve.feature_index])
                for curve in curves
                if curve.points
            ]
            if name == "complex" and rule["matching"] < 2 * TOLERANCE:
                continue  # another category, which only this kind lets a rule fire on
            assert math.prod(degrees) == pytest.approx(rule["matching"], abs=2 * TOLERANCE)
            checked_count += 1
    assert checked_count > 20


@pytest.mark.parametrize("name", ["additive", "grid", "complex", "hamming"])
def test_unknown_rule_id_is_rejected(name):
    model = fit_model(name)
    for rule in ("", "zz", "02", "ef" * 6):
        with pytest.raises(InputError, match="rule id does not exist"):
            model.get_membership_curves([0], rule)
