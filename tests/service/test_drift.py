"""Concept drift whose examples reach several replicas."""

import io

import numpy as np

from ruleengine.core.persistence import read_model
from tests.ruleengine.rules.test_label_order import compute_accuracy, generate_data
from tests.support.datasets import fit_chi_family, serialize_estimator
from tests.support.processes import ServerProcess


def test_alternating_replicas_equal_single_replica(server, shared_redis, tmp_path):
    (X, y) = generate_data(5000, 1)
    (X_test, y_test) = generate_data(3000, 2)
    X[:, 1] *= -1
    X_test[:, 1] *= -1
    content = serialize_estimator(fit_chi_family("ranges", *generate_data(4000, 0)))
    exports = []
    with ServerProcess(tmp_path, redis_url=shared_redis.url) as other:
        for replicas in ([server], [server, other]):
            server.push_model(content)
            for request_index, rows in enumerate(np.arange(5000).reshape(-1, 100)):
                examples = [{"features": X[row].tolist(), "class": int(y[row])} for row in rows]
                replicas[request_index % len(replicas)].post_learn(examples).raise_for_status()
            exports.append(server.download_model())
    assert exports[0] == exports[1]
    assert compute_accuracy(read_model(io.BytesIO(exports[1])), X_test, y_test) > 0.86
