#!lua
-- Writes entries to a table that is not published yet. KEYS and ARGV are for apply_change.
-- include _buckets
apply_change(1, unpack(ARGV))
