"""The command line of a server that omits the steps which follow a commit or a deletion.

Redis then holds what a crash would leave: pending chunks, a rollout's backlog and garbage. Such a
server may commit to each table only once.
"""

from unittest.mock import patch

from fuzzyserve.cli import main

if __name__ == "__main__":
    with (
        patch("fuzzyserve.store.commit_log._MAX_INLINE_CHUNKS", 0),
        patch("fuzzyserve.store.commit_log.apply_pending_update", lambda _, __, head, *___: head),
        patch("fuzzyserve.store.garbage.delete_expired_tables"),
        patch("fuzzyserve.updates.feedback_sources.update_candidate"),
        patch("fuzzyserve.updates.writer.update_candidate"),
    ):
        main()
