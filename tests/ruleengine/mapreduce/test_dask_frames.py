import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from ruleengine import ChiClassifier, InputError, create_estimator, fit_in_parts

RNG = np.random.default_rng(0)
FEATURES = ["a", "b"]
TABLE = pd.DataFrame(RNG.normal(size=(200, 2)), columns=FEATURES).assign(weight=RNG.random(200))
TABLE["y"] = np.where(TABLE.a + RNG.normal(size=200) > 0, "high", "low")


@pytest.mark.parametrize("method", ["additive", "auto", "chi", "compact", "complex", "hamming"])
def test_score_and_probabilities_equal_those_of_pandas_frame(method):
    model = create_estimator(method).fit(TABLE[FEATURES], TABLE.y)
    frame = dd.from_pandas(TABLE.assign(position=range(200)), npartitions=4)
    frame, table = frame[frame.position >= 70], TABLE[70:]  # the first partition is empty
    X = frame[FEATURES]
    assert model.score(X, frame.y) == model.score(table[FEATURES], table.y)
    expected_score = model.score(table[FEATURES], table.y, table.weight)
    assert model.score(X, frame.y, frame.weight) == pytest.approx(expected_score)
    expected = pd.DataFrame(model.predict_proba(table[FEATURES]), table.index, model.classes_)
    pd.testing.assert_frame_equal(model.predict_proba(X).compute(), expected)


def test_score_rejects_misaligned_target_and_zero_weights():
    model = ChiClassifier(labels=3).fit(TABLE[FEATURES], TABLE.y)
    frame = dd.from_pandas(TABLE, npartitions=4)
    for y in (TABLE.y, frame.y.repartition(npartitions=2)):
        with pytest.raises(InputError, match="Dask series with the same partitions"):
            model.score(frame[FEATURES], y)
    with pytest.raises(InputError, match="no row with a positive weight"):
        model.score(frame[FEATURES], frame.y, frame.weight * 0)


def test_adaptive_cluster_without_workers_runs_job(tmp_path):
    path = tmp_path / "table.csv"
    TABLE.to_csv(path, index=False)
    expected = fit_in_parts(ChiClassifier(labels=3), path, "y")
    cluster = LocalCluster(
        n_workers=0,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        model = fit_in_parts(ChiClassifier(labels=3), path, "y", scheduler=client)
    np.testing.assert_allclose(model.predict_proba(TABLE), expected.predict_proba(TABLE))
