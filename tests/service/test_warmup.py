"""The shared server's fixture makes the same check over all of the tests that use it."""

import pytest

from tests.support.datasets import (
    CHI_FAMILIES,
    fit_chi_family,
    generate_mixed_data,
    serialize_estimator,
)

MODEL_PATH = "/admin/models/default"
UNUSUAL_FEATURES = [1e9, None, 3, "new", True, 0]


@pytest.mark.parametrize("family", CHI_FAMILIES)
def test_no_kernel_compiles_after_ready(server, family):
    initial_kernels = server.list_compiled_kernels()
    (frame, classes) = generate_mixed_data(300)
    content = serialize_estimator(fit_chi_family(family, frame, classes))

    def classify_examples():
        lines = b'{"id": [1], "features": [1e9, null, 3, "other", true, 0]}\nbad\n' * 400
        for explain in (False, True):
            server.post_classify(UNUSUAL_FEATURES, explain=explain).raise_for_status()
            server.http_client.post(
                f"/classify/batch?explain={explain}", content=lines
            ).raise_for_status()

    server.push_model(content)
    classify_examples()
    pairs = zip(frame.rows(), classes.tolist()[::-1], strict=True)
    server.post_learn(
        [{"features": row, "class": class_value} for row, class_value in pairs]
    ).raise_for_status()
    rule = server.admin_client.get("/rules?class=big&text=is").json()["rules"][0]
    server.admin_client.post("/rules", json={"id": rule["id"], "weight": 0.5}).raise_for_status()
    server.post_learn([{"features": UNUSUAL_FEATURES, "class": "new"}]).raise_for_status()
    classify_examples()
    server.admin_client.post(f"{MODEL_PATH}/checkpoint").raise_for_status()
    server.push_model(server.download_model())
    classify_examples()
    assert len(initial_kernels) > 8
    assert server.list_compiled_kernels() == initial_kernels
