"""A worker's counters and logs."""
