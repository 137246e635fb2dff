"""Distance-based learning in an embedding: axis weights and prototype positions."""

import math

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.random import generate_random_bits
from ruleengine.utils.typing import BoolArray, Float32Array, Float64Array, Int64Array

_ADAM_STEPS = 100
_LEARNING_RATE = 0.3
_DISTANCE_CUTOFF = 6.0  # skips neighbors whose weight is below e^-6 of the nearest one's
_PROBABILITY_OFFSET = 0.1  # bounds the gradient of a row with no neighbor of its class

_LOSS_TEMPERATURE = 0.2  # in units of the relative margin, which is in [-1, 1]
_UPDATE_PASS_COUNT = 3  # per neighbor search, which costs more than an update pass


@inline
def _compute_row_distances(
    columns: Float32Array,
    is_crisp: BoolArray,
    weights: Float64Array,
    row: int,
    distances: Float32Array,
) -> None:
    """Write the weighted squared distances from `row` to `distances`, with inf for `row` itself."""
    for neighbor in range(len(distances)):
        distances[neighbor] = 0.0
    for axis in range(len(weights)):
        values = columns[axis]
        row_value = columns[axis, row]
        weight = np.float32(weights[axis])
        if is_crisp[axis]:
            for neighbor in range(len(distances)):
                distances[neighbor] += weight * np.float32(values[neighbor] != row_value)
        else:
            for neighbor in range(len(distances)):
                difference = values[neighbor] - row_value
                distances[neighbor] += weight * difference * difference
    distances[row] = np.inf


@kernel
def optimize_axis_weights(
    points: Float32Array,
    is_crisp: BoolArray,
    class_indices: Int64Array,
    weights: Float64Array,
    batch_size: int,
) -> Float64Array:
    """Optimize the `weights` of the squared differences by neighborhood components analysis.

    Adam on the logarithms of the weights maximizes the probability that a neighbor, drawn in
    proportion to exp(-distance), has the row's class.

    `points` is (row_count, axis_count), and `class_indices` is (row_count,). `is_crisp`, `weights`
    and the result are (axis_count,).
    """
    columns = np.ascontiguousarray(points.T)
    axis_count = len(weights)
    distances = np.empty(len(points), np.float32)
    # Non-negative floats sort like their bit patterns, and an integer minimum vectorizes.
    distance_bits = distances.view(np.int32)
    first_moment = np.zeros(axis_count)
    second_moment = np.zeros(axis_count)
    distance_sums = np.zeros((2, axis_count))  # over neighbors of other classes; of the same class
    for step in range(_ADAM_STEPS):
        gradient = np.zeros(axis_count)
        for draw in range(step * batch_size, (step + 1) * batch_size):
            row = generate_random_bits(draw) % len(points)
            _compute_row_distances(columns, is_crisp, weights, row, distances)
            min_bits = distance_bits[row]
            for neighbor in range(len(points)):
                min_bits = min(min_bits, distance_bits[neighbor])
            distance_bits[row] = min_bits  # to read it back as a float
            min_distance = distances[row]
            distances[row] = np.inf

            distance_sums[:] = 0.0
            same_class_odds = other_class_odds = 0.0
            for neighbor in range(len(points)):
                if distances[neighbor] < min_distance + _DISTANCE_CUTOFF:
                    odds = math.exp(min_distance - distances[neighbor])
                    is_same_class = class_indices[neighbor] == class_indices[row]
                    same_class_odds += odds if is_same_class else 0.0
                    other_class_odds += 0.0 if is_same_class else odds
                    for axis in range(axis_count):
                        difference = points[neighbor, axis] - points[row, axis]
                        distance_sums[int(is_same_class), axis] += odds * (
                            difference != 0 if is_crisp[axis] else difference * difference
                        )
            total_odds = max(same_class_odds + other_class_odds, 1.0)
            probability = same_class_odds / total_odds
            scale = 1 / (total_odds * (probability + _PROBABILITY_OFFSET) * batch_size)
            for axis in range(axis_count):
                repulsion = probability * distance_sums[0, axis]
                attraction = (1 - probability) * distance_sums[1, axis]
                gradient[axis] += (repulsion - attraction) * scale * weights[axis]

        first_moment = 0.8 * first_moment + 0.2 * gradient
        second_moment = 0.95 * second_moment + 0.05 * gradient**2
        unbiased_moment = second_moment / (1 - 0.95 ** (step + 1))
        denominator = np.sqrt(unbiased_moment) + 0.3 * math.sqrt(unbiased_moment.mean()) + 1e-9
        learning_rate = _LEARNING_RATE * (1 - 0.9 * step / _ADAM_STEPS)
        weights = weights * np.exp(learning_rate * first_moment / denominator)
    return weights


@inline
def _compute_squared_distance(
    point: Float32Array, center: Float32Array, scales: Float32Array
) -> float:
    """Return the scaled squared distance. An axis of scale 0 is crisp, and a mismatch adds 1."""
    total = 0.0
    for axis, scale in enumerate(scales):
        difference = point[axis] - center[axis]
        total += (difference * scale) ** 2 if scale else 1.0 * (difference != 0.0)
    return total


@kernel
def update_prototypes(
    centers: Float32Array,
    points: Float32Array,
    scales: Float32Array,
    nearest_same_class: Int64Array,
    nearest_other_class: Int64Array,
    learning_rate: float,
) -> Float64Array:
    """Move `centers` in place by generalized LVQ (Sato and Yamada), and return the margins.

    Each point attracts the center `nearest_same_class` and repels the center
    `nearest_other_class`, along the numeric axes only. An index of -1 means no such center.

    `centers` is (center_count, axis_count), `points` is (row_count, axis_count), and `scales` is
    (axis_count,). Both index arrays and the relative margins are (row_count,).
    """
    margins = np.empty(len(points))
    numeric_mask = (scales > 0).astype(np.float32)
    for _ in range(_UPDATE_PASS_COUNT):
        for row, point in enumerate(points):
            if nearest_same_class[row] < 0 or nearest_other_class[row] < 0:
                margins[row] = -1.0 if nearest_same_class[row] < 0 else 1.0
                continue
            same_center = centers[nearest_same_class[row]]
            other_center = centers[nearest_other_class[row]]
            same_distance = _compute_squared_distance(point, same_center, scales)
            other_distance = _compute_squared_distance(point, other_center, scales)
            margin = (other_distance - same_distance) / (other_distance + same_distance + 1e-12)
            margins[row] = margin
            loss = 1 / (1 + math.exp(margin / _LOSS_TEMPERATURE))
            step = learning_rate * (4 * loss * (1 - loss) if margin < 0 else 2 * loss)
            attraction = np.float32(step * (1 + margin))
            repulsion = np.float32(step * (1 - margin))
            for axis in range(len(scales)):
                mask = numeric_mask[axis]
                same_center[axis] += mask * attraction * (point[axis] - same_center[axis])
                other_center[axis] -= mask * repulsion * (point[axis] - other_center[axis])
    return margins
