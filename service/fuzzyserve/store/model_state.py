"""Tells a worker what has changed: by events where Redis permits channels, and by polling."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from redis.client import PubSub
from redis.exceptions import ResponseError

from fuzzyserve.store.connection import RedisClient, make_script_command, translate_redis_errors
from fuzzyserve.store.keys import COMMITS_CHANNEL, EVENTS_CHANNEL, MODELS_KEY, ModelKeys, TableKeys
from fuzzyserve.store.lua import load_script

_COMMITS_CHANNEL_BYTES = COMMITS_CHANNEL.encode()

_READ_MODEL_STATE_SCRIPT = load_script("read_model_state")


class ModelState(NamedTuple):
    """A model on its primary. A failover may still undo it, so it only prompts a closer look."""

    active_uid: str  # empty if no version is active
    last_number: int  # 0 if the model does not exist
    expired_table_count: int
    commit_id: str  # of the active version, like the next two
    revision: int
    unsaved_ms: int  # the age of the oldest update that is in no checkpoint, or -1
    policy_time: int
    rollout_change_id: str  # empty unless a rollout is running
    has_rollout: int  # 1 also if it was stopped

    @property
    def has_stopped_rollout(self) -> bool:
        return bool(self.has_rollout and not self.rollout_change_id)

    @property
    def needs_cleanup(self) -> bool:
        return self.expired_table_count > 0 or not self.last_number


def read_model_states(client: RedisClient, known_uids: Mapping[str, str]) -> dict[str, ModelState]:
    """Return the state of each named model that can be read now.

    `known_uids` has the uid that was last active in each. A script must declare the key of the
    head that it reads, so a model with another active version takes a second call.
    """
    states = {}
    while known_uids:
        commands = []
        for name, uid in known_uids.items():
            keys = ModelKeys(name)
            key_names = (keys.catalog, keys.garbage, TableKeys(name, uid, 0).head)
            commands.append(make_script_command(_READ_MODEL_STATE_SCRIPT, key_names))
        changed_uids = {}
        for name, reply in zip(known_uids, client.read_each(commands), strict=True):
            if reply is None:
                continue
            values = (value.decode() if isinstance(value, bytes) else value for value in reply)
            state = ModelState._make(values)
            if state.active_uid == known_uids[name]:
                states[name] = state
            else:
                changed_uids[name] = state.active_uid
        known_uids = changed_uids
    return states


def watch_events(
    client: RedisClient,
    get_interval: Callable[[bool], float],
    on_commit: Callable[[str], None],
) -> Iterator[str | None]:
    """Yield the name of each model whose catalog is edited, and `None` at once and periodically.

    In between, `on_commit` gets the name of each model that has learned. `get_interval` gives the
    period in seconds, depending on whether the subscription is permitted.
    """
    pool = client.monitor.get_primary(MODELS_KEY).node.pool
    with translate_redis_errors(), PubSub(pool) as pubsub:
        pubsub.subscribe(EVENTS_CHANNEL, COMMITS_CHANNEL)
        is_subscribed = True
        deadline = time.monotonic()
        while True:
            try:
                message = pubsub.get_message(timeout=max(0, deadline - time.monotonic())) or {}
            except ResponseError:
                is_subscribed = False
                deadline = time.monotonic()
                continue
            if message.get("type") == "message":
                name = message["data"].decode(errors="replace")
                if message["channel"] == _COMMITS_CHANNEL_BYTES:
                    on_commit(name)
                else:
                    yield name
            if time.monotonic() >= deadline:
                yield None
                deadline = time.monotonic() + get_interval(is_subscribed)
