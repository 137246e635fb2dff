"""The inputs of a model kind's warmup function.

A server runs a kind's warmup before it needs the kernels, so that numba never compiles one on the
event loop or under a lock.
"""

from collections.abc import Callable

from ruleengine.core.changes import Change
from ruleengine.core.features import CategoricalFeature, ContinuousFeature, make_strong_partition
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import OnlineModel

# Serves, updates, lists and stores a model with the features and classes of `WARMUP_MANIFEST`.
# Returns a function that applies further changes to that model.
type WarmupCallback = Callable[[OnlineModel], Callable[[Change], None]]

WARMUP_MANIFEST = Manifest(
    kind="",
    features=(
        ContinuousFeature(
            name="load",
            labels=make_strong_partition(["low", "medium", "high"], [0, 5, 10]),
            low=0,
            high=10,
            impute=5,
        ),
        CategoricalFeature(name="region", categories=("north", "south")),
    ),
    classes=("ok", "alert"),
)
