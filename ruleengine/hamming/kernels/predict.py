"""Classifies keys by the vote table if possible, else by multi-index hashing, else by a scan."""

from typing import NamedTuple

from ruleengine.core.predictions import NO_CLASS
from ruleengine.hamming.kernels.exhaustive import lookup_votes, scan_records
from ruleengine.hamming.kernels.multi_index import prefetch_block, search_multi_index
from ruleengine.hamming.kernels.storage import (
    HammingIndex,
    SearchWorkspace,
    VoteAccumulator,
    has_votes,
    reset_votes,
)
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.intrinsics import prefetch
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

QUERY_BLOCK_SIZE = 32  # the number of rows that are searched together
NEAREST_FALLBACK, MAJORITY_FALLBACK, NO_FALLBACK = range(3)
# The cost of a nearest-neighbor search is rarely known in advance, so its budget is the cost of a
# scan divided by this.
_NEAREST_BUDGET_DIVISOR = 4


class HammingPredictArgs(NamedTuple):
    hamming_index: HammingIndex
    fallback: int
    class_weights: Float64Array  # (class_count,)
    workspace: SearchWorkspace
    keys: Int64Array  # (row_count, 2 * word_count)
    predictions: AnyArray  # (row_count,), initialized by `binarize_rows`
    probabilities: Float64Array  # (row_count, class_count), or empty
    distance_counts: Float64Array  # (row_count, bit_count + 1), or (row_count, 0)


@inline
def _try_indexed_search(
    args: HammingPredictArgs, key: Int64Array, accumulator: VoteAccumulator, query: int
) -> bool:
    """Collect the votes of the complete codes, or return `False` if that requires a scan."""
    index = args.hamming_index
    uses_nearest = args.fallback == NEAREST_FALLBACK
    # With a vote table a code is one word, so key[1] is the mask of missing bits.
    if len(index.vote_table) and key[1] == 0 and accumulator.distance_counts.shape[1] == 0:
        reset_votes(accumulator, query, index.radius)
        if lookup_votes(index, key[0], uses_nearest, accumulator, query):
            return True
    max_distance = index.radius
    budget = index.complete_buffer.size[0] * (len(key) // 2)  # the cost of a scan
    while True:
        reset_votes(accumulator, query, max_distance)
        if not search_multi_index(index, key, accumulator, query, budget, args.workspace):
            reset_votes(accumulator, query, index.bit_count if uses_nearest else index.radius)
            return False
        if not uses_nearest or max_distance == index.bit_count or has_votes(accumulator, query):
            return True
        max_distance = index.bit_count
        budget //= _NEAREST_BUDGET_DIVISOR


@inline
def _write_prediction(
    args: HammingPredictArgs, row: int, accumulator: VoteAccumulator, query: int
) -> None:
    index = args.hamming_index
    prediction = args.predictions[row]
    votes = accumulator.votes[query]
    is_valid = prediction["class_index"] == NO_CLASS
    has_neighbors = is_valid and has_votes(accumulator, query)
    best_class, max_votes = NO_CLASS, 0.0
    total_votes = 0.0
    for class_index in range(len(votes)):
        count = votes[class_index] if has_neighbors else index.class_totals[class_index]
        class_votes = count * args.class_weights[class_index]
        votes[class_index] = class_votes
        total_votes += class_votes
        if class_votes > max_votes:
            best_class, max_votes = class_index, class_votes
    if is_valid and (has_neighbors or args.fallback != NO_FALLBACK):
        prediction["class_index"] = best_class
    prediction["entry_index"] = accumulator.max_distances[query] if has_neighbors else -1
    prediction["covered"] = has_neighbors and accumulator.max_distances[query] == index.radius
    if len(args.probabilities):
        for class_index in range(len(votes)):
            probability = votes[class_index] / total_votes if total_votes > 0 else 1 / len(votes)
            args.probabilities[row, class_index] = probability


@inline
def _predict_keys(args: HammingPredictArgs) -> None:
    index, workspace = args.hamming_index, args.workspace
    needs_scan = workspace.needs_scan
    for start in range(0, len(args.keys), QUERY_BLOCK_SIZE):
        end = start + QUERY_BLOCK_SIZE
        keys = args.keys[start:end]
        predictions = args.predictions[start:end]
        accumulator = VoteAccumulator(
            workspace.votes, workspace.max_distances, args.distance_counts[start:end]
        )
        if len(index.vote_table):
            for next_row in range(end, min(end + QUERY_BLOCK_SIZE, len(args.keys))):
                prefetch(index.vote_table, args.keys[next_row, 0] * index.vote_table.shape[1])
        elif len(keys) > 1:
            prefetch_block(index, keys, workspace.key_slots)

        needs_complete_scan = False
        for query in range(len(keys)):
            is_valid = predictions[query]["class_index"] == NO_CLASS
            needs_scan[query] = is_valid and not _try_indexed_search(
                args, keys[query], accumulator, query
            )
            predictions[query]["by_scan"] = needs_scan[query]
            needs_complete_scan |= needs_scan[query]

        # Pass 0 scans the complete codes if necessary, and pass 1 the partial codes for every valid
        # query. With a loop, `scan_records` is inlined only once.
        for scan_pass in range(0 if needs_complete_scan else 1, 2):
            buffer = index.partial_buffer if scan_pass else index.complete_buffer
            if scan_pass:
                for query in range(len(keys)):
                    needs_scan[query] = predictions[query]["class_index"] == NO_CLASS
            scan_records(index, buffer, keys, needs_scan, accumulator, workspace.tile_distances)

        for query in range(len(keys)):
            _write_prediction(args, start + query, accumulator, query)


@kernel
def pack_predict_args(args: HammingPredictArgs) -> KernelArgs[HammingPredictArgs]:
    """Pack `args` without copying its arrays. `HammingPredictArgs` gives their shapes."""
    return KernelArgs(args)


@kernel
def predict_keys(packed_args: KernelArgs[HammingPredictArgs]) -> None:
    """Classify `keys`, which is (row_count, 2 * word_count), into the output arrays.

    These are `predictions`, `probabilities` and `distance_counts`. A prediction's `entry` is the
    distance up to which records voted, or -1 if none did. `workspace` is overwritten.
    """
    _predict_keys(packed_args.items)
