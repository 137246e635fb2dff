#!lua flags=allow-oom
-- Applies one chunk of a table's pending update, if exactly expected_count chunks remain.
-- KEYS[3..] are buckets. Returns the number of chunks that remain, or nil after another commit.
-- include _buckets
-- include _manifest_patch
local head_key, patch_key = KEYS[1], KEYS[2]
local commit_id, expected_count, patch_json, change, bucket_indices = unpack(ARGV)
local head = redis.call('HMGET', head_key, 'commit', 'pending_chunks')
if head[1] ~= commit_id then return false end
if head[2] ~= expected_count then return tonumber(head[2]) end
apply_change(3, change, bucket_indices)
merge_patch(patch_key, patch_json)
local remaining_count = redis.call('HINCRBY', head_key, 'pending_chunks', -1)
if remaining_count == 0 then redis.call('HDEL', head_key, 'pending_change', 'pending_patch') end
return remaining_count
