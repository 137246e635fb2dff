"""Settings of the server and of its clients."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ruleengine.utils.errors import InputError

_HOST_PATTERN = re.compile(r"\*|(\*\.)?[\w-]+(\.[\w-]+)*", re.ASCII)
_MIN_DRIFT_WINDOW_ROWS = 200  # so that a full window has enough rows to be scored


class Settings(BaseSettings):
    """Every field can be set by an environment variable, such as FUZZYSERVE_REDIS_URL."""

    model_config = SettingsConfigDict(env_prefix="FUZZYSERVE_", env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    workers: int = Field(default=1, ge=1, le=256)
    demo: bool = False
    redis_url: SecretStr | None = None
    redis_password: SecretStr | None = None
    redis_sentinel_password: SecretStr | None = None
    redis_replicas: int | None = Field(default=None, ge=0, le=100)
    data_dir: Path = Field(default_factory=lambda: user_data_path("fuzzyserve"))
    admin_token: SecretStr | None = None
    classify_token: SecretStr | None = None
    url: str | None = None
    keep_versions: int = Field(default=5, ge=1, le=1000)
    keep_learned_days: float = Field(default=30, ge=0, le=36_500)
    keep_checkpoints: int = Field(default=3, ge=1, le=1000)
    checkpoint_seconds: float = Field(default=3600, ge=0, le=1e9)
    keep_record_days: float = Field(default=30, gt=0, le=36_500)
    max_record_bytes: int = Field(default=1 << 30, ge=0, le=1 << 50)
    drift_window_rows: int = Field(default=2000, ge=0, le=100_000_000)
    max_update_bytes: int = Field(default=32 << 20, ge=1)
    max_feed_bytes: int = Field(default=64 << 20, ge=1)
    max_example_bytes: int = Field(default=4 << 20, ge=1)
    max_model_bytes: int = Field(default=2 << 30, ge=1)
    max_extra_version_bytes: int = Field(default=2 << 30, ge=0)
    max_batch_bytes: int = Field(default=64 << 30, ge=1)
    max_tensor_bytes: int = Field(default=64 << 20, ge=1)
    max_spool_bytes: int = Field(default=4 << 30, ge=1)
    max_inflation: int = Field(default=600, ge=1)
    max_requests: int = Field(default=1024, ge=1)
    max_batches: int = Field(default=64, ge=1)
    hold_batch_replies: bool | None = None
    stall_seconds: float = Field(default=60, gt=0)
    swap_seconds: float = Field(default=300, gt=0)
    linger_seconds: int = Field(default=0, ge=0)
    drain_seconds: int = Field(default=30, ge=1)
    log_format: Literal["auto", "json", "text"] = "auto"
    access_log: bool = False
    decision_log: Path | None = None

    @field_validator("data_dir", "decision_log")
    @classmethod
    def _make_path_absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @field_validator("drift_window_rows")
    @classmethod
    def _check_window_rows(cls, row_count: int) -> int:
        if 0 < row_count < _MIN_DRIFT_WINDOW_ROWS:
            raise ValueError(f"it must be at least {_MIN_DRIFT_WINDOW_ROWS}, or 0 to count nothing")
        return row_count

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _parse_hosts(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        hosts = value.lower().replace(",", " ").split()
        for host in hosts:
            if not _HOST_PATTERN.fullmatch(host):
                raise ValueError(f"{host!r} must be NAME, *.NAME or *, without a scheme or port")
        return hosts

    @field_validator("admin_token", "classify_token")
    @classmethod
    def _check_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        text = token.get_secret_value().strip()
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("a token must be printable ASCII text")
        return SecretStr(text)


def load_settings(**options: Any) -> Settings:
    """Read the settings from the environment, overridden by the `options` that are not `None`."""
    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        raise InputError.from_validation(error) from None
