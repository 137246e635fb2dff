"""Exhaustive methods: the linear scan, the paper's vote table and the evaluation of all radii."""

import numpy as np

from ruleengine.hamming.kernels.storage import (
    HammingIndex,
    ScanBuffer,
    VoteAccumulator,
    VoteTable,
    add_record_votes,
)
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_ones, count_trailing_zeros, prefetch
from ruleengine.utils.typing import BoolArray, Float32Array, Float64Array, Int64Array

TILE_SIZE = 512
# A vote table cell that cannot represent its votes is saturated permanently. Queries for its code
# use another search method.
SATURATED = 0xFFFF
CORRECT, SQUARED_ERROR, COVERED = range(3)  # the metrics that `evaluate_radii` returns

# The maximum distances for which `_can_skip_tile` saves time. Below them the first word alone
# rejects a tile, and above them the bound rarely does.
_MIN_BOUNDED_DISTANCE, _MAX_BOUNDED_DISTANCE = 18, 78
_PREFETCH_DISTANCE = 16


@inline
def _can_skip_tile(
    buffer: ScanBuffer, start: int, end: int, key: Int64Array, max_distance: int
) -> bool:
    """Return whether a lower bound from the first four words excludes every code of the tile.

    The OR of two words' differences bounds their distance with half as many population counts.
    """
    word_count = len(buffer.codes)
    words_0, words_1 = buffer.codes[0, start:end], buffer.codes[1, start:end]
    words_2, words_3 = buffer.codes[2, start:end], buffer.codes[3, start:end]
    code = key[0], key[1], key[2], key[3]
    low_known_mask = ~(key[word_count] | key[word_count + 1])
    high_known_mask = ~(key[word_count + 2] | key[word_count + 3])
    sign_bits = 0  # becomes negative if any bound is at most `max_distance`
    for offset in range(len(words_0)):
        low = ((words_0[offset] ^ code[0]) | (words_1[offset] ^ code[1])) & low_known_mask
        high = ((words_2[offset] ^ code[2]) | (words_3[offset] ^ code[3])) & high_known_mask
        sign_bits |= count_ones(low) + count_ones(high) - (max_distance + 1)
    return sign_bits >= 0


@inline
def _compute_tile_distances(
    buffer: ScanBuffer, start: int, key: Int64Array, max_distance: int, distances: Int64Array
) -> bool:
    """Write the tile's `distances`. Return `False` early if all of them exceed `max_distance`."""
    word_count = len(buffer.codes)
    end = start + len(distances)
    can_use_bound = (
        word_count >= 4
        and not len(buffer.known_masks)
        and _MIN_BOUNDED_DISTANCE <= max_distance <= _MAX_BOUNDED_DISTANCE
    )
    if can_use_bound and _can_skip_tile(buffer, start, end, key, max_distance):
        return False
    for word in range(word_count):
        record_words = buffer.codes[word, start:end]
        query_word, known_mask = key[word], ~key[word_count + word]
        carry_mask = -np.int64(word > 0)  # the first word discards the previous distances
        sign_bits = 0  # becomes negative if any distance is at most `max_distance`
        if len(buffer.known_masks):
            record_masks = buffer.known_masks[word, start:end]
            for offset in range(len(distances)):
                difference = (record_words[offset] ^ query_word) & known_mask & record_masks[offset]
                distances[offset] = (distances[offset] & carry_mask) + count_ones(difference)
                sign_bits |= distances[offset] - (max_distance + 1)
        else:
            for offset in range(len(distances)):
                difference = (record_words[offset] ^ query_word) & known_mask
                distances[offset] = (distances[offset] & carry_mask) + count_ones(difference)
                sign_bits |= distances[offset] - (max_distance + 1)
        if sign_bits >= 0:
            return False
    return True


@inline
def _compute_hit_mask(distances: Int64Array, max_distance: int) -> int:
    hit_mask = 0
    for offset in range(len(distances)):
        hit_mask |= int(distances[offset] <= max_distance) << offset
    return hit_mask


@inline
def scan_records(
    index: HammingIndex,
    buffer: ScanBuffer,
    keys: Int64Array,
    needs_scan: BoolArray,
    accumulator: VoteAccumulator,
    tile_distances: Int64Array,
) -> None:
    """Compare the selected `keys` with every code of `buffer`, one cache-sized tile at a time."""
    for start in range(0, buffer.size[0], TILE_SIZE):
        distances = tile_distances[: min(TILE_SIZE, buffer.size[0] - start)]
        for query in range(len(keys)):
            if not needs_scan[query]:
                continue
            max_distance = accumulator.max_distances[query]
            if not _compute_tile_distances(buffer, start, keys[query], max_distance, distances):
                continue
            for mask_start in range(0, len(distances), 64):
                hit_mask = _compute_hit_mask(distances[mask_start : mask_start + 64], max_distance)
                while hit_mask:
                    offset = mask_start + count_trailing_zeros(hit_mask)
                    hit_mask &= hit_mask - 1
                    record = buffer.record_indices[start + offset]
                    distance = distances[offset]
                    if distance <= accumulator.max_distances[query]:
                        add_record_votes(index, record, distance, accumulator, query)


@inline
def _add_saturating(cell: int, count: float) -> int:
    is_exact = cell != SATURATED and count == np.floor(count) and 0 <= cell + count < SATURATED
    return cell + int(count) if is_exact else SATURATED


@inline
def _add_cells(target: VoteTable, source: VoteTable) -> None:
    for cell in range(len(target)):
        target[cell] = min(np.uint32(target[cell]) + np.uint32(source[cell]), np.uint32(SATURATED))


@kernel
def fill_vote_table(table: VoteTable, radius: int, codes: Int64Array, counts: Float64Array) -> None:
    """Write into `table` the votes of the records within `radius` of every possible code.

    `table` is (2**bit_count, class_count), `codes` is (record_count,), and `counts` is
    (record_count, class_count). Dynamic programming over the bits is much cheaper than visiting the
    Hamming ball of each record.
    """
    cell_count = len(table)
    # Row d has the votes of the records that differ in at most d bits, all of them below `bit`.
    ball_votes = np.empty((radius + 1, cell_count), np.uint16)
    for class_index in range(table.shape[1]):
        ball_votes[0] = 0
        for record in range(len(codes)):
            ball_votes[0, codes[record]] = _add_saturating(0, counts[record, class_index])
        for distance in range(1, radius + 1):
            for cell in range(cell_count):
                ball_votes[distance, cell] = ball_votes[0, cell]
        bit = 1
        while bit < cell_count:
            for distance in range(radius, 0, -1):
                outer, inner = ball_votes[distance], ball_votes[distance - 1]
                if bit < 32:
                    for cell in range(cell_count):
                        outer[cell] = min(outer[cell] + inner[cell ^ bit], SATURATED)
                else:
                    for start in range(0, cell_count, bit):
                        flipped = start ^ bit
                        _add_cells(outer[start : start + bit], inner[flipped : flipped + bit])
            bit *= 2
        for cell in range(cell_count):
            table[cell, class_index] = ball_votes[radius, cell]


@kernel
def update_vote_table(
    table: VoteTable, ball_masks: Int64Array, codes: Int64Array, count_deltas: Float64Array
) -> None:
    """Add each code's `count_deltas` to the cells of `table` in its Hamming ball, in place.

    `table` is (2**bit_count, class_count), `codes` is (record_count,), and `count_deltas` is
    (record_count, class_count). `ball_masks` is (ball_size,) and holds the ball's XOR masks.
    """
    ball_size = len(ball_masks)
    for record in range(len(codes)):
        code = codes[record]
        for class_index in range(table.shape[1]):
            delta = count_deltas[record, class_index]
            if delta == 0:
                continue
            for mask_index in range(ball_size):
                prefetch_index = min(mask_index + _PREFETCH_DISTANCE, ball_size - 1)
                prefetch(table, (code ^ ball_masks[prefetch_index]) * table.shape[1])
                cell = code ^ ball_masks[mask_index]
                table[cell, class_index] = _add_saturating(table[cell, class_index], delta)


@inline
def _accumulate_cell_votes(table: VoteTable, code: int, votes: Float64Array) -> int:
    """Add the cell of `code` to `votes`, and return the cell's largest count."""
    max_count = 0
    for class_index in range(table.shape[1]):
        votes[class_index] += table[code, class_index]
        max_count = max(max_count, np.int64(table[code, class_index]))  # type: ignore[assignment]
    return max_count


@inline
def lookup_votes(
    index: HammingIndex, code: int, uses_nearest: bool, accumulator: VoteAccumulator, query: int
) -> bool:
    """Add the votes of the complete codes from the vote table. Return whether they are valid."""
    table = index.vote_table
    votes = accumulator.votes[query]
    max_count = _accumulate_cell_votes(table, code, votes)
    if max_count == 0 and uses_nearest:
        # A record at distance radius + 1 is counted in radius + 1 of the adjacent cells.
        for bit in range(index.bit_count):
            max_count = max(max_count, _accumulate_cell_votes(table, code ^ (1 << bit), votes))
        accumulator.max_distances[query] += 1
        for class_index in range(len(votes)):
            votes[class_index] /= accumulator.max_distances[query]
    return max_count < SATURATED and (max_count > 0 or not uses_nearest)


@kernel
def evaluate_radii(
    keys: Int64Array,
    y_true: Int64Array,
    record_keys: Int64Array,
    record_classes: Int64Array,
    record_weights: Float64Array,
    class_count: int,
    bit_count: int,
) -> Float32Array:
    """Return the metrics of each row at each radius, as (3, row_count, bit_count + 1).

    The fallback is the nearest records. `keys` is (row_count, 2 * word_count), and `y_true` is
    (row_count,). `record_keys` is transposed, (2 * word_count, record_count). `record_classes` and
    `record_weights` are (record_count,).
    """
    word_count = keys.shape[1] // 2
    metrics = np.zeros((3, len(keys), bit_count + 1), np.float32)
    distances = np.zeros(len(record_classes), np.int64)
    votes = np.zeros((bit_count + 1, class_count))
    for row in range(len(keys)):
        distances.fill(0)
        votes.fill(0)
        for word in range(word_count):
            query_word, query_missing = keys[row, word], keys[row, word_count + word]
            record_words, record_missing = record_keys[word], record_keys[word_count + word]
            for record in range(len(distances)):
                known_mask = ~(record_missing[record] | query_missing)
                distances[record] += count_ones((record_words[record] ^ query_word) & known_mask)
        for record in range(len(distances)):
            votes[distances[record], record_classes[record]] += record_weights[record]
        first_unscored_radius = 0
        for radius in range(bit_count + 1):
            total_votes = sum_of_squares = 0.0
            best_class = 0
            for class_index in range(class_count):
                if radius:
                    votes[radius, class_index] += votes[radius - 1, class_index]
                total_votes += votes[radius, class_index]
                sum_of_squares += votes[radius, class_index] ** 2
                is_better = votes[radius, class_index] > votes[radius, best_class]
                best_class = class_index if is_better else best_class
            if total_votes > 0:
                true_votes = votes[radius, y_true[row]]
                squared_error = sum_of_squares / total_votes**2 - 2 * true_votes / total_votes + 1
                # Smaller radii without votes fall back to this one.
                for scored_radius in range(first_unscored_radius, radius + 1):
                    metrics[CORRECT, row, scored_radius] = best_class == y_true[row]
                    metrics[SQUARED_ERROR, row, scored_radius] = squared_error
                metrics[COVERED, row, radius] = 1
                first_unscored_radius = radius + 1
    return metrics
