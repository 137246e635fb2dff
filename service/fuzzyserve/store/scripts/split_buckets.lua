#!lua flags=allow-oom
-- Splits the source_count buckets from KEYS[2] on. Rewriting both halves keeps their compact
-- encoding. The later KEYS and ARGV[4..] are for apply_change.
-- Returns the new split count, or nil on a write conflict.
-- include _buckets
-- include _head
local head_key, expected_commit, expected_splits = KEYS[1], ARGV[1], ARGV[2]
local source_count = tonumber(ARGV[3])
if not is_head_unchanged(head_key, expected_commit, expected_splits) then return false end
redis.call('DEL', unpack(KEYS, 2, 1 + source_count))
apply_change(2 + source_count, unpack(ARGV, 4))
return redis.call('HINCRBY', head_key, 'splits', source_count)
