"""Runs one scenario headless against a running server."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from fuzzyserve import Client, ClientError
from fuzzyserve.cli.options import DataDirOption
from fuzzyserve.client.transport import load_admin_token
from fuzzyserve.settings import load_settings
from loadtest.config import LoadTestConfig
from loadtest.examples import generate_random_features
from loadtest.policies import generate_policy
from ruleengine.utils.errors import InputError

Scenario = Literal["single", "batch", "learning", "swaps", "mixed", "decisions", "rollouts"]
USER_CLASSES_BY_SCENARIO: dict[Scenario, list[str]] = {
    "single": ["ClassifyUser"],
    "batch": ["BatchUser"],
    "learning": ["ClassifyUser", "LearnUser"],
    "swaps": ["ClassifyUser", "BatchUser", "SwapUser"],
    "mixed": ["ClassifyUser", "BatchUser", "LearnUser", "SwapUser"],
    "decisions": ["DecisionUser", "RecordUser", "FeedbackUser", "PolicyUser", "RollbackUser"],
    "rollouts": ["CanaryUser", "BatchUser", "CountingLearnUser", "RolloutUser"],
}
_EXTRA_LOCUSTFILES = {"decisions": ["decision_users.py"], "rollouts": ["rollout_users.py"]}
_READ_ONLY_SCENARIOS = ("single", "batch")
_MIN_MIXED_USER_COUNT = 10


@contextmanager
def _create_temporary_model(client: Client, model: str) -> Iterator[tuple[str, str]]:
    """Yield the name and file path of a copy of `model`, so that updates do not modify it."""
    name = f"loadtest-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.fuzzy")
        client.pull(path, model)
        client.push(path, name)
        try:
            yield name, str(path)
        finally:
            client.delete(name)


def _supports_counterfactuals(client: Client, model: str, metadata: dict[str, Any]) -> bool:
    try:
        client.classify(generate_random_features(metadata), model=model, counterfactual=True)
    except ClientError as error:
        if error.status != HTTPStatus.UNPROCESSABLE_CONTENT:
            raise
        return False
    return True


def run_load_test(
    scenario: Scenario,
    url: Annotated[str | None, Option(help="Default: as for `fuzzyserve push`.")] = None,
    model: str = "default",
    users: Annotated[int, Option(min=1)] = 20,
    seconds: Annotated[int, Option(min=1)] = 30,
    batch_rows: Annotated[int, Option(min=1)] = 1000,
    swap_seconds: Annotated[float, Option(min=0, help="The delay between swaps.")] = 2,
    max_p99_ms: Annotated[
        float | None, Option(help="Fail if the overall p99 latency is higher.")
    ] = None,
    csv: Annotated[Path | None, Option(help="Path prefix for Locust's CSV statistics.")] = None,
    data_dir: DataDirOption = None,
) -> None:
    """Load-test a server. Exits with 1 if any request fails or any response is invalid."""
    user_classes = USER_CLASSES_BY_SCENARIO[scenario]
    if len(user_classes) > 1 and users < _MIN_MIXED_USER_COUNT:
        raise InputError(
            f"scenario {scenario!r} needs --users of at least {_MIN_MIXED_USER_COUNT}, got {users}"
        )
    settings = load_settings(url=url, data_dir=data_dir)
    if scenario in _READ_ONLY_SCENARIOS:
        secret = settings.classify_token or settings.admin_token
        token = secret.get_secret_value() if secret else None
    else:
        token = load_admin_token(settings)
    with ExitStack() as stack:
        client = stack.enter_context(Client(url, token=token))
        model_path = None
        if scenario not in _READ_ONLY_SCENARIOS:
            model, model_path = stack.enter_context(_create_temporary_model(client, model))
        metadata = dict(client.metadata(model))
        has_counterfactuals = False
        if scenario == "decisions":
            has_counterfactuals = _supports_counterfactuals(client, model, metadata)
            client.put_policy(generate_policy(metadata, revision=1), model, if_revision=0)
        config = LoadTestConfig(
            model,
            metadata,
            token,
            model_path,
            batch_rows,
            swap_seconds,
            max_p99_ms,
            has_counterfactuals,
        )
        locustfiles = ["locustfile.py", *_EXTRA_LOCUSTFILES.get(scenario, ())]
        options: dict[str, object] = {
            "locustfile": ",".join(str(Path(__file__).with_name(name)) for name in locustfiles),
            "host": client.url,
            "users": users,
            "spawn-rate": users,
            "run-time": seconds,
            "stop-timeout": 60,
            "loglevel": "WARNING",
        }
        if csv:
            options["csv"] = csv
        command = [sys.executable, "-m", "locust", "--headless", "--only-summary"]
        command += [f"--{name}={value}" for name, value in options.items()]
        command += user_classes
        exit_code = subprocess.run(command, env=os.environ | config.to_environment()).returncode
    raise typer.Exit(exit_code)


if __name__ == "__main__":
    try:
        typer.run(run_load_test)
    except (InputError, ClientError) as error:
        sys.exit(f"error: {error}")
