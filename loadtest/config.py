"""The configuration that `python -m loadtest` passes to the Locust process."""

import os
from typing import Any

import msgspec

CONFIG_ENV_VAR = "FUZZYSERVE_LOADTEST_CONFIG"


class LoadTestConfig(msgspec.Struct):
    model: str
    metadata: dict[str, Any]  # the response of `/metadata`
    token: str | None
    model_path: str | None  # the model file that `SwapUser` uploads
    batch_rows: int
    swap_seconds: float
    max_p99_ms: float | None
    has_counterfactuals: bool

    def to_environment(self) -> dict[str, str]:
        return {CONFIG_ENV_VAR: msgspec.json.encode(self).decode()}

    @classmethod
    def from_environment(cls) -> LoadTestConfig:
        return msgspec.json.decode(os.environ[CONFIG_ENV_VAR], type=cls)
