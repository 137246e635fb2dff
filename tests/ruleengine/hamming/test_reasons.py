import numpy as np
import pytest

from ruleengine import HammingClassifier
from ruleengine.core.features import ContinuousFeature
from ruleengine.core.manifest import Manifest
from ruleengine.hamming.binarizer import pack_bits
from ruleengine.hamming.model import HammingModel
from ruleengine.rules.kernels.nearest import COMPETITOR_COUNT
from tests.support.reasons import assert_reason_is_true

FEATURES = tuple(ContinuousFeature.from_range(f"x{index}", 0, 1, True) for index in range(5))


def generate_settings(rng, has_thresholds):
    conditions = [
        {"feature": f"x{rng.integers(len(FEATURES))}", "above": rng.random()} for _ in range(70)
    ]
    predicates = []
    for _ in range(66 if has_thresholds else 0):
        indices = rng.choice(len(conditions), 3, replace=False).tolist()
        predicates.append(
            {"at_least": int(rng.integers(1, 4)), "yes": indices[:2], "no": indices[2:]}
        )
    return {"conditions": conditions, "tallies": predicates, "radius": 3}


def compute_difference_shares(bits, records, counts):
    differences = np.abs(records - bits) == 1  # false if either bit is NaN
    weights = np.exp(-3 * (0.25 * differences.sum(axis=1) - 0.1 * np.log(counts)))
    return weights @ differences / weights.sum()


def sum_by_feature(settings, row, bits, separations):
    predicates = settings["tallies"] or [{"yes": [index], "no": []} for index in range(len(bits))]
    totals = np.zeros(len(FEATURES))
    for predicate, bit, separation in zip(predicates, bits, separations, strict=True):
        feature_indices = []
        for index in predicate["yes"] + predicate["no"]:
            condition = settings["conditions"][index]
            value = row[feature_index := int(condition["feature"][1:])]
            is_expected = (value > condition["above"]) == (index in predicate["yes"])
            if not np.isnan(value) and is_expected == bit:
                feature_indices.append(feature_index)
        np.add.at(totals, feature_indices, separation / max(1, len(feature_indices)))
    return totals


@pytest.mark.parametrize("seed", range(20))
def test_reasons_are_true_and_match_reference(seed):
    rng = np.random.default_rng(seed)
    settings = generate_settings(rng, has_thresholds=seed % 2)
    bit_count = len(settings["tallies"] or settings["conditions"])
    records = rng.choice([0, 1, np.nan], (COMPETITOR_COUNT, bit_count), p=[0.48, 0.48, 0.04])
    record_classes = np.arange(COMPETITOR_COUNT) % 3
    counts = rng.integers(1, 9, COMPETITOR_COUNT)
    model = HammingModel(
        Manifest(kind="hamming", features=FEATURES, classes=(0, 1, 2), settings=settings),
        np.hstack([pack_bits(records == 1), pack_bits(np.isnan(records))]),
        np.eye(3)[record_classes] * np.c_[counts],
    )
    rows = rng.random((30, len(FEATURES)))
    rows[::3, 0] = np.nan
    predictions = HammingClassifier.from_model(model).explain(rows, reasons=9)
    for row, prediction in zip(rows, predictions, strict=True):
        code = prediction["neighbourhood"]["code"]
        bits = np.array([np.nan if character == "?" else int(character) for character in code])
        is_own = record_classes == prediction["class"]
        competitor_fractions, own_shares = (
            compute_difference_shares(bits, records[mask], counts[mask])
            for mask in (~is_own, is_own)
        )
        expected = sum_by_feature(settings, row, bits, competitor_fractions - own_shares).clip(0)
        actual = np.zeros(len(FEATURES))
        for reason in prediction["reasons"]:
            actual[int(reason["features"][0][1:])] = reason["contribution"]
            assert_reason_is_true(
                reason, {f"x{index}": value for index, value in enumerate(row)}, FEATURES
            )
        assert actual == pytest.approx(expected, abs=6e-4)
