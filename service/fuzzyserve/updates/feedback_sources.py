"""Takes feedback from HTTP requests and from the update stream. Callers hold the writer lock."""

from collections.abc import Sequence
from itertools import chain

import msgspec

from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.coordination import Lease
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.update_stream import Acknowledgement, DeadLetter, StreamEntry
from fuzzyserve.updates.feedback import commit_feedback
from fuzzyserve.updates.feedback_input import Label, parse_feedback, summarize_outcomes
from fuzzyserve.updates.mirroring import update_candidate
from fuzzyserve.updates.planning import UpdateRequest
from ruleengine.utils.errors import InputError


class FeedbackRequests:
    """Keeps the labels' outcomes across write conflicts, so that a response counts each once."""

    def __init__(self, store: ModelStore, requests: Sequence[UpdateRequest]) -> None:
        self._store = store
        self._unparsed_requests = list(requests)
        self._labels: dict[UpdateRequest, list[Label]] = {}

    def process_requests(self, replica: Replica, lease: Lease) -> None:
        lease.check_learning(replica.keys.name)
        for request in self._unparsed_requests:
            try:
                self._labels[request] = parse_feedback(request.body, replica.model.manifest)
            except InputError as error:
                request.response_future.set_exception(error)
        self._unparsed_requests = []
        all_labels = list(chain.from_iterable(self._labels.values()))
        commit_feedback(self._store, replica, lease, all_labels, allow_oom=False)
        update_candidate(self._store, replica, lease)
        position = {"version": replica.version.number, "revision": replica.head.revision}
        for request, labels in self._labels.items():
            response = msgspec.json.encode(summarize_outcomes(labels) | position)
            request.response_future.set_result(response)


def consume_feedback_entries(
    store: ModelStore, replica: Replica, lease: Lease, entries: Sequence[StreamEntry]
) -> None:
    """The acknowledgement need not be atomic with the commits, since a label is learned once."""
    labels_by_entry = {}
    dead_letters = []
    for entry in entries:
        try:
            labels_by_entry[entry.id] = parse_feedback(entry.body, replica.model.manifest)
        except InputError as error:
            dead_letters.append(DeadLetter(entry.id, str(error), error.field or ""))
    all_labels = list(chain.from_iterable(labels_by_entry.values()))
    # A backlog in the update stream may be what fills Redis.
    commit_feedback(store, replica, lease, all_labels, allow_oom=True)
    for entry_id, labels in labels_by_entry.items():
        if any(label.outcome not in ("learned", "duplicate") for label in labels):
            summary = msgspec.json.encode(summarize_outcomes(labels)).decode()
            dead_letters.append(
                DeadLetter(entry_id, f"some labels were not learned: {summary}", "id")
            )
    acknowledgement = Acknowledgement([entry.id for entry in entries], dead_letters)
    store.update_streams.acknowledge_entries(replica.keys.name, acknowledgement)
