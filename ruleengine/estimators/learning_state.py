"""Serializes the part of a stream learner's state that its model file lacks."""

import pickle
from functools import cache
from importlib.metadata import version

from ruleengine.core.model import OnlineModel

type SerializedState = tuple[str, bytes]  # the release that wrote the state, and the state

_PROTOCOL = 5  # keeps arrays read-only or writable, on which a kernel's signature depends


@cache
def _get_release() -> str:
    return version("fuzzyserve")


def serialize_learning_state(model: OnlineModel) -> SerializedState:
    # A nested pickle, because joblib would separate shared arrays and may map them read-only.
    return _get_release(), pickle.dumps(model.get_learning_state(), _PROTOCOL)


def restore_learning_state(model: OnlineModel, state: SerializedState) -> None:
    """Restore `state`, unless another release wrote it, whose indexes may have another layout."""
    release, data = state
    if release == _get_release():
        model.set_learning_state(pickle.loads(data))
