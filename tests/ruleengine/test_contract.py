"""The contract that every registered method and model kind must meet."""

import copy
import datetime
import gc
import pickle
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name

import msgspec
import numpy as np
import polars as pl
import pytest
from sklearn.base import clone

import ruleengine
from ruleengine import HammingClassifier, InputError
from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.model import EditableRuleModel, RuleFilter, count_pinned_rules
from ruleengine.core.persistence import build_model, iter_model_bytes
from ruleengine.core.predictions import ALL_MISSING, INFINITE_VALUE, PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT, MAX_REASON_COUNT
from ruleengine.core.registry import KINDS, METHODS, find_method, register_package
from ruleengine.drift.training import fit_with_distributions
from ruleengine.estimators.online import OnlineClassifier
from ruleengine.preprocessing.columns import as_column
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame, get_feature_columns
from ruleengine.preprocessing.schema_extension import encode_examples
from tests.support.datasets import generate_mixed_data, make_grid_classifier, serialize_estimator
from tests.support.reasons import assert_reason_is_true

REASON_KEYS = {"reasons", "baseline", "remainder"}
ESTIMATORS = [resolve_name(method.estimator) for method in METHODS.values()]
DIRECT_METHODS = [name for name, method in METHODS.items() if method.kind]  # all but "auto"
ONLINE_ESTIMATORS = [cls for cls in ESTIMATORS if issubclass(cls, OnlineClassifier)]
VARIANTS = {  # besides each method's defaults
    "chi grid": make_grid_classifier(3),
    "hamming table": HammingClassifier(1, bits=10),
    "hamming all": HammingClassifier(4, bits="all"),
}
FRAME, CLASSES = generate_mixed_data(500)
TRAIN_ROWS, TEST_ROWS = slice(300), slice(300, None)


@pytest.fixture(scope="module", autouse=True)
def minimal_kind():
    register_package("tests.support.minimal_kind")
    yield
    del KINDS["minimal_kind"], METHODS["minimal_kind"]


@pytest.fixture(scope="module", params=[*DIRECT_METHODS, "minimal_kind", *VARIANTS])
def fitted(request):
    name = request.param
    estimator = VARIANTS[name] if name in VARIANTS else resolve_name(METHODS[name].estimator)()
    return clone(estimator).fit(FRAME[TRAIN_ROWS], CLASSES[TRAIN_ROWS])


def make_examples(model, frame, classes):
    columns = get_feature_columns(as_frame(frame), model.manifest)
    return encode_examples(model.manifest, columns, as_column(classes))


def convert_to_all_containers(frame):
    """Return the same rows in every container that `X` may be."""
    rows = frame.rows()
    named_containers = [frame, frame.select(reversed(frame.columns)).with_columns(extra=1)]
    named_containers += [named_frame.to_pandas() for named_frame in named_containers] + [
        named_frame.to_dicts() for named_frame in named_containers
    ]
    return [*named_containers, rows, list(map(list, rows)), np.array(rows, object)]


def encode_test_frame(model):
    return encode_frame(as_frame(FRAME), model.manifest)


def list_reasons(model):
    rows = encode_test_frame(model)[:100]
    explanations = model.explain_rows(rows, model.classify_rows(rows, probabilities=True))
    return [
        [(reason["text"], round(reason["contribution"], 6)) for reason in explanation["reasons"]]
        for explanation in explanations
    ]


def test_registry_entries_resolve_and_every_kind_has_method():
    assert {method.kind for method in METHODS.values()} == {*KINDS, None}
    for entry in (*KINDS.values(), *METHODS.values()):
        assert all(resolve_name(reference) for reference in entry if ":" in str(reference))


def test_estimator_matches_its_learner_and_is_exported(fitted):
    manifest = fitted.model_.manifest
    method = find_method(manifest.kind, manifest.training_info.get("weights"))
    assert type(fitted) is getattr(ruleengine, type(fitted).__name__)
    assert type(fitted) is resolve_name(method.estimator)
    learner = resolve_name(method.learner)(**fitted.get_params())
    model = fit_with_distributions(
        learner, FRAME[TRAIN_ROWS], CLASSES[TRAIN_ROWS], None, False, str
    )
    assert b"".join(iter_model_bytes(model)) == serialize_estimator(fitted)


def test_prediction_is_accurate_and_does_not_modify_model(fitted):
    before = serialize_estimator(fitted)
    assert fitted.score(FRAME[TEST_ROWS], CLASSES[TEST_ROWS]) > 0.7
    assert fitted.explain(FRAME) == fitted.explain(FRAME)
    assert serialize_estimator(fitted) == before


def test_batch_prediction_equals_single_rows_and_argmax(fitted):
    predictions = fitted.explain(FRAME)
    probabilities = fitted.predict_proba(FRAME)
    assert predictions[::5] == [fitted.explain(FRAME[row])[0] for row in range(0, len(FRAME), 5)]
    assert fitted.predict(FRAME).tolist() == [prediction["class"] for prediction in predictions]
    assert (fitted.classes_[probabilities.argmax(axis=1)] == fitted.predict(FRAME)).all()
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert fitted.predict(FRAME[:0]).shape == (0,)
    assert all(
        prediction[KINDS[fitted.model_.manifest.kind].explanation_key]["text"]
        for prediction in predictions
    )


def test_reasons_are_short_ordered_and_true_of_example(fitted):
    frame = pl.concat(
        [
            FRAME,
            FRAME[:30].with_columns(colour=pl.lit("unseen"), bit=7, size=pl.col("size") * 3),
            FRAME[:30].with_columns(size=None),
            FRAME[:30].with_columns(colour=None, count=None),
        ],
        how="vertical_relaxed",
    )
    features = fitted.model_.manifest.features
    for example, prediction in zip(frame.to_dicts(), fitted.explain(frame), strict=True):
        reasons = prediction["reasons"]
        assert 1 <= len(reasons) <= DEFAULT_REASON_COUNT
        contributions = [reason["contribution"] for reason in reasons]
        assert contributions == sorted(contributions, key=lambda value: (value <= 0, -abs(value)))
        for reason in reasons:
            assert_reason_is_true(reason, example, features)


def test_reason_count_limits_reasons_and_changes_nothing_else(fitted):
    def drop_reason_keys(prediction):
        return {key: prediction[key] for key in prediction.keys() - REASON_KEYS}

    plain = fitted.explain(FRAME[:50], reasons=0)
    assert not any("reasons" in prediction for prediction in plain)
    for reason_count in (1, np.int64(2), MAX_REASON_COUNT):
        predictions = fitted.explain(FRAME[:50], reasons=reason_count)
        assert all(1 <= len(prediction["reasons"]) <= reason_count for prediction in predictions)
        assert list(map(drop_reason_keys, predictions)) == list(map(drop_reason_keys, plain))
    for invalid_count in (-1, MAX_REASON_COUNT + 1, 1.5, True, "2", None):
        with pytest.raises(InputError, match="`reasons` must be an integer from 0 to 1000"):
            fitted.explain(FRAME[:1], reasons=invalid_count)


def test_modifying_reasons_does_not_affect_later_explanations(fitted):
    expected = copy.deepcopy(fitted.explain(FRAME[:5]))
    for prediction in fitted.explain(FRAME[:5]):
        prediction["reasons"][0]["features"].clear()
        prediction["reasons"][0].clear()
    assert fitted.explain(FRAME[:5]) == expected


def test_feature_importances_cover_every_input_column(fitted):
    frame = FRAME.with_columns(constant=1.0)
    estimator = clone(fitted)
    assert not hasattr(estimator, "feature_importances_")
    importances = estimator.fit(frame[TRAIN_ROWS], CLASSES[TRAIN_ROWS]).feature_importances_
    assert importances.shape == (estimator.n_features_in_,) == (frame.width,)
    assert importances.min() >= 0
    assert importances.sum() == pytest.approx(1)
    importance_by_name = dict(zip(frame.columns, importances, strict=True))
    assert not any(importance_by_name[name] for name in ("constant", *estimator.unused_columns_))
    assert max(frame.columns, key=importance_by_name.get) in ("size", "gaps", "colour")
    assert np.array_equal(copy.deepcopy(estimator).feature_importances_, importances)


def test_prediction_is_independent_of_container_and_column_order(fitted):
    unusual_rows = FRAME[:2].with_columns(size=1e6, gaps=None, colour=pl.lit("unseen"), bit=7)
    frame = pl.concat([unusual_rows, FRAME[:3]], how="vertical_relaxed")
    expected = fitted.explain(frame)
    assert all(
        fitted.explain(container) == expected for container in convert_to_all_containers(frame)
    )
    for row, prediction in enumerate(expected):
        assert all(
            fitted.explain(container) == [prediction]
            for container in convert_to_all_containers(frame[row])
        )


def test_invalid_row_raises_same_error_alone_and_in_batch(fitted):
    row = FRAME[0]
    invalid_values = ("large", True, np.inf, datetime.date(2020, 1, 1))
    for invalid_row in (
        row.drop("size"),
        *(row.with_columns(size=pl.lit(value)) for value in invalid_values),
    ):
        for single, doubled in zip(
            convert_to_all_containers(invalid_row),
            convert_to_all_containers(pl.concat([invalid_row, invalid_row])),
            strict=True,
        ):
            with pytest.raises(InputError) as batch_error:
                fitted.predict(doubled)
            with pytest.raises(InputError, match=re.escape(str(batch_error.value))):
                fitted.predict(single)


def test_concurrent_single_row_predictions_equal_batch(fitted):
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(fitted.predict_proba, ([row] for row in FRAME.rows())))
    assert np.array_equal(np.concatenate(actual), fitted.predict_proba(FRAME))


def test_repeated_predictions_and_updates_do_not_leak_memory(fitted):
    model = build_model(fitted.model_.iter_changes()).to_online_model()
    examples = make_examples(model, FRAME[:50], CLASSES[:50])
    rows = FRAME[:5].rows()

    def measure_memory(round_count):
        for _ in range(round_count):
            model.prepare_change(model.compute_update(examples).change)()
            for subset in (rows, rows[:1]):
                fitted.explain(subset)
        gc.collect()
        # Python's cache of attribute names fills with small blocks for a long time.
        return sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.size > 100)

    tracemalloc.start()
    try:
        before, after = measure_memory(5), measure_memory(30)
    finally:
        tracemalloc.stop()
    assert after - before < 10 * examples.rows.nbytes


def test_learn_in_place_equals_row_by_row_updates(fitted):
    with_predictions, without_predictions, reference = (
        build_model(fitted.model_.iter_changes()).to_online_model() for _ in range(3)
    )
    examples = make_examples(reference, FRAME[300:360], CLASSES[300:360])
    expected = []
    for row in range(len(examples.class_indices)):
        single_row = examples.select_rows(slice(row, row + 1))
        expected.append(reference.classify_rows(single_row.rows).predictions["class_index"][0])
        reference.prepare_change(reference.compute_update(single_row).change)()
    assert with_predictions.learn_in_place(examples, return_predictions=True).tolist() == expected
    without_predictions.learn_in_place(examples, return_predictions=False)
    first, *others = (
        model.classify_rows(encode_test_frame(model), probabilities=True).probabilities
        for model in (reference, with_predictions, without_predictions)
    )
    assert all(other == pytest.approx(first) for other in others)


@pytest.mark.parametrize("estimator", ONLINE_ESTIMATORS, ids=lambda cls: cls.__name__)
def test_predict_then_learn_batch_equals_single_rows(estimator):
    batch_estimator = estimator().fit(FRAME[TRAIN_ROWS], CLASSES[TRAIN_ROWS])
    row_estimator = copy.deepcopy(batch_estimator)
    later_rows = FRAME[300:390]
    classes = np.where(later_rows["size"] > 80, "huge", CLASSES[300:390])
    weights = np.arange(90) % 3 + 1
    expected = batch_estimator.predict_then_learn(later_rows, classes, weights)
    for row in range(len(later_rows)):
        containers = convert_to_all_containers(later_rows[row])
        row_range = slice(row, row + 1)
        single_row = containers[row % len(containers)]
        predicted = [row_estimator.predict(single_row)[0] for _ in range(2)]
        learned = row_estimator.predict_then_learn(
            single_row, classes[row_range], weights[row_range]
        )
        assert [*predicted, *learned] == [expected[row]] * 3
    assert row_estimator.predict_proba(FRAME) == pytest.approx(batch_estimator.predict_proba(FRAME))


def test_saved_copied_and_pickled_estimators_predict_identically(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    loaded = ruleengine.load(tmp_path / "model")
    for other in (loaded, copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        assert other.explain(FRAME) == fitted.explain(FRAME)
        assert other.get_params() == fitted.get_params()
        assert serialize_estimator(other) == serialize_estimator(fitted)
    assert serialize_estimator(
        clone(loaded).fit(FRAME[TRAIN_ROWS], CLASSES[TRAIN_ROWS])
    ) == serialize_estimator(fitted)


def test_bound_call_equals_classify_rows_and_flags_invalid_rows(fitted):
    model = fitted.model_
    rows = encode_test_frame(model)[:40].copy()
    rows[0] = np.nan
    rows[1, 0] = np.inf
    rows[2, 0] = 1e6
    expected = model.classify_rows(rows, probabilities=True, novel=True)
    assert expected.predictions["class_index"][1] == INFINITE_VALUE
    assert (
        expected.predictions["class_index"][0] == ALL_MISSING
    ) != model.manifest.allows_all_missing
    assert expected.novel_mask[2, 0]
    row = rows[:1].copy()
    batch = PredictionBatch.allocate_buffers(
        row, len(model.manifest.classes), probabilities=True, novel=True
    )
    classify = model.bind_buffers(row, batch)
    for index in range(2, len(rows)):
        row[0] = rows[index]
        classify()
        for actual_array, other in zip(batch[1:], expected[1:], strict=True):
            assert np.array_equal(actual_array[0], other[index])
        assert batch.predictions[0]["class_index"] == expected.predictions[index]["class_index"]


@pytest.mark.parametrize(("redact", "reason_count"), [(True, 4), (False, 0), (False, 1000)])
@pytest.mark.parametrize("is_updated", [False, True])
def test_encoded_explanations_equal_msgspec_encoding(fitted, redact, reason_count, is_updated):
    model = fitted.model_
    if is_updated:
        model = copy.deepcopy(fitted).model_.to_online_model()
        model.learn_in_place(make_examples(model, FRAME[:9], CLASSES[:9]), return_predictions=False)
    rows = encode_test_frame(model).copy()
    rows[1], rows[2::3, 0] = np.nan, np.nan
    batch = model.classify_rows(rows, probabilities=True, novel=True)
    lines = [
        msgspec.json.encode(explanation) + b"\n"
        for explanation in model.explain_rows(rows, batch, redact, reason_count)
    ]
    assert model.encode_explanations(rows, batch, redact, reason_count) == b"".join(lines)
    invalid_rows = np.full_like(rows, np.inf)
    invalid_batch = model.classify_rows(invalid_rows, probabilities=True, novel=True)
    text = model.encode_explanations(invalid_rows, invalid_batch, redact, reason_count)
    assert text.count(b"\n") == len(rows)
    row_buffer = rows[:1].copy()
    row_batch = model.classify_rows(row_buffer, probabilities=True, novel=True)
    classify_buffer = model.bind_buffers(row_buffer, row_batch)
    encode_buffer = model.bind_explanation(row_buffer, row_batch)
    for row_buffer[0], expected in zip(rows[:20], lines, strict=False):
        classify_buffer()
        assert encode_buffer(redact, reason_count) == expected


def test_replica_and_rebuilt_model_equal_updated_model(fitted):
    history = list(fitted.model_.iter_changes())
    writer, replica = (build_model(history).to_online_model() for _ in range(2))
    later_rows = FRAME[TEST_ROWS].with_columns(pl.col("colour").replace("red", "violet"))
    classes = np.where(later_rows["size"] > 80, "huge", CLASSES[TEST_ROWS])
    for row_range in (slice(1), slice(1, 20), slice(20, None), slice(50)):
        examples = make_examples(writer, later_rows[row_range], classes[row_range])
        before = writer.classify_rows(examples.rows).predictions["class_index"]
        change, is_correct = writer.compute_update(examples)
        apply = writer.prepare_change(change)
        assert np.array_equal(
            writer.classify_rows(examples.rows).predictions["class_index"], before
        )
        assert len(is_correct) == len(before)
        list_reasons(writer)  # fills the caches that the change must invalidate
        apply()
        assert np.array_equal(writer.get_entries(change.codes).values.sum(), change.values.sum())
        history.append(Change.from_bytes(change.to_bytes()))
        for _ in range(2):  # applying a change is idempotent
            replica.prepare_change(history[-1])()
    assert "huge" in writer.manifest.classes
    expected = writer.classify_rows(encode_test_frame(writer), probabilities=True).probabilities
    for other in (replica, build_model(history)):
        assert other.get_size_stats() == writer.get_size_stats()
        actual = other.classify_rows(encode_test_frame(other), probabilities=True).probabilities
        assert actual == pytest.approx(expected)
        assert list_reasons(other) == list_reasons(writer)
        assert other.compute_feature_importances() == pytest.approx(
            writer.compute_feature_importances()
        )


def test_invalid_change_is_rejected_atomically(fitted):
    model = build_model(fitted.model_.iter_changes()).to_online_model()
    full_change = Change.concatenate_changes(list(model.iter_changes()))
    size_stats = model.get_size_stats()
    invalid_codes = PackedCodes.from_list([b"\xff" * 999])
    for change in (
        Change(None, invalid_codes, full_change.values[-1:]),
        Change(None, full_change.codes, -1 - full_change.values),
        Change(None, full_change.codes, full_change.values + np.nan),
        Change(None, full_change.codes, np.ones((len(full_change.codes), 50))),
        Change(model.manifest.copy_with(classes=model.manifest.classes[::-1])),
    ):
        with pytest.raises(InputError):
            model.prepare_change(change)
        with pytest.raises(InputError):
            build_model([full_change, change])
    assert len(model.get_entries(invalid_codes).codes) == count_pinned_rules(model) == 0
    assert isinstance(model, EditableRuleModel) == (model.manifest.kind in ("rules", "complex"))
    if isinstance(model, EditableRuleModel):
        assert model.list_rules(RuleFilter(pinned=True), None, 10).rules == []
    assert model.get_size_stats() == size_stats


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_docstring_describes_every_parameter_and_attribute(estimator_class):
    estimator = estimator_class().fit(FRAME[:40], CLASSES[:40])
    attributes = {name for name in dir(estimator) if re.fullmatch(r"[a-z]\w*_", name)}
    documented = set(re.findall(r"^(\w+) : ", estimator_class.__doc__, re.MULTILINE))
    assert documented - {"transfer_report_"} == attributes | estimator.get_params().keys()


def test_package_lists_its_lazy_exports():
    assert set(ruleengine.__all__) <= set(dir(ruleengine))
