import io
import pickle
import pickletools
from decimal import Decimal

import joblib
import pandas as pd
import polars as pl
import pytest

from ruleengine import ChiClassifier, InputError, create_estimator
from tests.support.datasets import generate_mixed_data, serialize_estimator

FRAME, CLASSES = generate_mixed_data(1200)
ONLINE_METHODS = ("additive", "auto", "chi", "complex", "hamming")
METHODS = (*ONLINE_METHODS, "compact")
CONVERTERS = {
    "polars": lambda frame: frame.cast({"colour": pl.Categorical}),
    "pandas": lambda frame: pd.DataFrame(frame.to_dicts()),
    "matrix": lambda frame: frame.select("size", "count", "bit").to_numpy().astype(float),
    "decimal": lambda frame: [row | {"count": Decimal(row["count"])} for row in frame.to_dicts()],
}


class CustomClassifier(ChiClassifier):
    pass


class NumpyUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.partition(".")[0] == "numpy"
        return super().find_class(module, name)


def assert_public_pickle(estimator):
    """Check the globals and the model in the pickle of `estimator`, and return the loaded copy."""
    if learning_state := estimator.__getstate__().get("_learning_state"):
        NumpyUnpickler(io.BytesIO(learning_state[1])).load()
    # Protocol 3 is the last whose GLOBAL opcode has the module and the name as its argument.
    operations = list(pickletools.genops(pickle.dumps(estimator, protocol=3)))
    names = {argument for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    others = {name for name in names if not name.startswith(("builtins ", "numpy ", "numpy."))}
    assert others == {"ruleengine create_estimator"}
    if hasattr(estimator, "model_"):
        assert serialize_estimator(estimator) in [argument for _, argument, _ in operations]
    loaded = pickle.loads(pickle.dumps(estimator))
    assert (type(loaded), loaded.get_params()) == (type(estimator), estimator.get_params())
    assert vars(loaded).keys() == vars(estimator).keys()
    return loaded


@pytest.mark.parametrize("method", METHODS)
def test_unfitted_and_fitted_pickles_name_only_public_paths(method, tmp_path):
    estimator = assert_public_pickle(create_estimator(method).set_params(n_jobs=1))
    estimator.fit(FRAME[:300], CLASSES[:300])
    joblib.dump(estimator, tmp_path / "estimator")
    for loaded in (assert_public_pickle(estimator), joblib.load(tmp_path / "estimator", "r")):
        assert loaded.explain(FRAME[:50]) == estimator.explain(FRAME[:50])


@pytest.mark.parametrize("method", ONLINE_METHODS)
@pytest.mark.parametrize("data_format", CONVERTERS)
@pytest.mark.parametrize("first_call", ["fit", "partial_fit"])
def test_stream_continues_after_pickling(method, data_format, first_call):
    convert, estimator = CONVERTERS[data_format], create_estimator(method)
    loaded = assert_public_pickle(getattr(estimator, first_call)(convert(FRAME[:9]), CLASSES[:9]))
    for rows in (slice(9, 40), slice(40, None)):  # each reaches a restart from the buffered rows
        estimator.partial_fit(convert(FRAME[rows]), CLASSES[rows])
        loaded = assert_public_pickle(loaded.partial_fit(convert(FRAME[rows]), CLASSES[rows]))
        assert serialize_estimator(loaded) == serialize_estimator(estimator)


@pytest.mark.parametrize("method", ["additive", "auto", "chi", "compact", "complex"])
def test_pickle_keeps_transfer_report(method):
    source = create_estimator(method).fit(FRAME[:200], CLASSES[:200])
    adapted = source.transfer(FRAME[200:240], CLASSES[200:240])
    assert assert_public_pickle(adapted).transfer_report_ == adapted.transfer_report_


def test_pickle_keeps_subclass():
    estimator = CustomClassifier(labels=3).fit(FRAME[:100], CLASSES[:100])
    loaded = pickle.loads(pickle.dumps(estimator))
    assert type(loaded) is CustomClassifier
    assert serialize_estimator(loaded) == serialize_estimator(estimator)


def test_create_estimator_rejects_unknown_method():
    with pytest.raises(InputError, match="method must be one of auto, additive, chi"):
        create_estimator("forest")
