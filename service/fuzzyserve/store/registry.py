"""The names of all models, and of the deleted ones.

On a cluster no script can change these together with a model. A name is therefore registered before
its model has a table, and removed after it has no key. Only its catalog says that a model exists.
"""

import secrets

from fuzzyserve.errors import ConflictError
from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.format_guard import RAISE_FIELD_SCRIPT
from fuzzyserve.store.keys import MODELS_KEY, STORE_KEY, ModelKeys
from fuzzyserve.store.lua import load_script

MAX_MODELS = 1000

_REGISTER_MODEL_SCRIPT = load_script("register_model", MAX_MODELS=MAX_MODELS)
_UNREGISTER_MODEL_SCRIPT = load_script("unregister_model")


class ModelRegistry:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    def list_names(self) -> list[str]:
        return sorted(name.decode() for name in self._client.execute("HKEYS", MODELS_KEY))

    def register_name(self, name: str) -> None:
        """The model must have a catalog or a table lease, or the name may be removed again."""
        token = secrets.token_hex(8)
        if not self._client.write_script(_REGISTER_MODEL_SCRIPT, [MODELS_KEY], name, token):
            raise ConflictError(f"there are already {MAX_MODELS} models, which is the limit")

    def unregister_if_unused(self, name: str) -> None:
        token = self._client.execute("HGET", MODELS_KEY, name)
        keys = ModelKeys(name)
        # A former primary may lack the model, but then it cannot confirm replication.
        (key_count,) = self._client.read(
            [("EXISTS", keys.catalog, keys.garbage)], lambda replies: not replies[0]
        )
        if token is not None and not key_count:
            self._client.run_script(_UNREGISTER_MODEL_SCRIPT, [MODELS_KEY], name, token)

    def record_deletion(self, name: str, activation_time: int, last_number: int) -> None:
        """Call before deleting a catalog, so that no worker takes its absence for data loss."""
        self._client.run_script(
            RAISE_FIELD_SCRIPT, [STORE_KEY], f"last-version:{name}", last_number
        )
        self._client.write_script(
            RAISE_FIELD_SCRIPT, [STORE_KEY], _get_tombstone_field(name), activation_time
        )

    def get_deleted_last_number(self, name: str) -> int:
        """Return the greatest version number of the deleted models of `name`, or 0."""
        return int(self._client.execute("HGET", STORE_KEY, f"last-version:{name}") or 0)

    def get_deleted_activation_time(self, name: str) -> int | None:
        """Return the `activation_time` of the last deleted catalog of `name`, if there is one."""
        value = self._client.execute("HGET", STORE_KEY, _get_tombstone_field(name))
        return None if value is None else int(value)


def _get_tombstone_field(name: str) -> str:
    return f"deleted:{name}"
