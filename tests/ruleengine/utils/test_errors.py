import pickle

import pytest

from ruleengine.utils.errors import InputError, ModelFormatError, RowError


@pytest.mark.parametrize(
    "error", [InputError("bad", "age"), ModelFormatError("bad"), RowError(3, "bad", "age")]
)
def test_error_survives_pickling(error):
    """Dask and joblib pickle an error that is raised in a worker process."""
    loaded = pickle.loads(pickle.dumps(error))
    assert (type(loaded), str(loaded), vars(loaded)) == (type(error), str(error), vars(error))
