"""The state of online learning that is held in memory and replicated with each change."""

import numpy as np

from ruleengine.additive.entries import CLASS_SUPPORT_COLUMNS
from ruleengine.additive.kernels.layout import SUPPORT
from ruleengine.additive.online.kernels.class_mix import COMPONENT_COUNT, ClassMix
from ruleengine.additive.online.kernels.drift import DRIFT_TEST_DTYPE, WINDOW_SIZE, DriftTest
from ruleengine.additive.online.kernels.gradient import INTERCEPT_ENTRY
from ruleengine.additive.state import AdditiveState
from ruleengine.core.manifest import Manifest

_FIXED_DTYPE = np.dtype(
    [
        ("status", DRIFT_TEST_DTYPE, (1,)),
        ("window", np.int16, (WINDOW_SIZE, 2)),
        ("posteriors", np.float64, (2, COMPONENT_COUNT)),
    ]
)
_CLASS_BYTES = COMPONENT_COUNT * np.dtype(np.float64).itemsize


class StreamMonitor:
    """The class mix and the drift test, as views of one buffer that ends with the classes."""

    def __init__(self, manifest: Manifest) -> None:
        class_count = len(manifest.classes)
        class_weights = np.array(manifest.get_class_weights(), np.float64)
        self._buffer = np.zeros(_FIXED_DTYPE.itemsize + class_count * _CLASS_BYTES, np.uint8)
        fixed = self._buffer[: _FIXED_DTYPE.itemsize].view(_FIXED_DTYPE)
        components = self._buffer[_FIXED_DTYPE.itemsize :].view(np.float64)
        held_out = manifest.training_info.get("held_out")
        held_out_error = max(1.0 - held_out["accuracy"], 0.0) if held_out else 0.0
        self.drift_test = DriftTest(
            fixed["status"][0], fixed["window"][0], class_weights, held_out_error
        )
        self.class_mix = ClassMix._make(
            [*fixed["posteriors"][0], components.reshape(class_count, -1)]
        )

    def to_bytes(self) -> bytes:
        return self._buffer.tobytes()

    def load_bytes(self, data: bytes) -> None:
        """Restore the output of `to_bytes`, which may be of a monitor with fewer classes."""
        self._buffer[: len(data)] = np.frombuffer(data, np.uint8)
        self._buffer[len(data) :] = 0


def create_monitor(state: AdditiveState) -> StreamMonitor:
    """Return a monitor for which the stream so far was shuffled, with the model's class mix."""
    monitor = StreamMonitor(state.manifest)
    monitor.class_mix.label_posteriors[0] = monitor.class_mix.offset_posteriors[0] = 1.0
    intercept = state.values[INTERCEPT_ENTRY]
    class_weights = monitor.drift_test.class_weights
    masses = intercept[CLASS_SUPPORT_COLUMNS] / np.where(class_weights > 0, class_weights, 1.0)
    if masses.any():
        prior = masses / masses.sum()
        monitor.class_mix.components[:] = prior[:, np.newaxis]
        monitor.class_mix.components[:, 0] *= intercept[SUPPORT]
    return monitor
