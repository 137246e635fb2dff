"""A model kind needs only its own package and one registration line."""

import subprocess
import sys

from tests.support.datasets import generate_mixed_data
from tests.support.processes import ServerProcess

REGISTRATION = "register_package('tests.support.minimal_kind')"
PROGRAM = f"""
from ruleengine.core.registry import register_package
{REGISTRATION}
from fuzzyserve.cli import main
main()
"""
COMMAND = [sys.executable, "-c", PROGRAM]
HIGH_FEATURES = [99, 3, 1, "red", True, 0]


def test_registered_kind_trains_serves_and_learns(tmp_path, redis_server):
    frame, classes = generate_mixed_data(200)
    data = tmp_path / "data.csv"
    model = tmp_path / "model.fuzzy"
    frame.with_columns(kind=classes).write_csv(data)
    train = [
        *COMMAND,
        "train",
        data,
        "--target",
        "kind",
        "--out",
        model,
        "--method",
        "minimal_kind",
    ]
    with ServerProcess(tmp_path, command=COMMAND, redis_url=redis_server.url) as server:
        assert "The minimal kind has warmed up with 3 classes" in server.log_path.read_text()
        assert b"2 sides from 200 rows" in subprocess.check_output(train)
        server.push_model(model)
        prediction = server.post_classify(HIGH_FEATURES, explain=True).json()
        assert (prediction["class"], prediction["side"]) == ("big", {"text": "size is high"})

        server.post_learn([{"features": HIGH_FEATURES, "class": "huge"}] * 200).raise_for_status()
        server.push_model(server.download_model(), "copy")
        for name in ("default", "copy"):
            assert server.post_classify(HIGH_FEATURES, model=name).json()["class"] == "huge"
