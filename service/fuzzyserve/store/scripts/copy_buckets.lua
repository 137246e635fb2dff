#!lua
-- Copies a batch of a table's buckets, whose source and target keys alternate in KEYS[3..].
-- The target's head counts the buckets in its field 'copied', so that any writer can resume. The
-- source's head replaces it after the last batch.
-- Returns the number of buckets copied so far, or nil on a write conflict.
-- include _head
local source_head_key, target_head_key = KEYS[1], KEYS[2]
local expected_commit, expected_splits = ARGV[1], ARGV[2]
local start, bucket_count = tonumber(ARGV[3]), tonumber(ARGV[4])
if redis.call('HEXISTS', target_head_key, 'commit') == 1 then return bucket_count end
if not is_head_unchanged(source_head_key, expected_commit, expected_splits) then return false end
local copied_count = tonumber(redis.call('HGET', target_head_key, 'copied') or 0)
if copied_count ~= start then return copied_count end
for index = 3, #KEYS, 2 do redis.call('COPY', KEYS[index], KEYS[index + 1]) end
copied_count = start + (#KEYS - 2) / 2
if copied_count < bucket_count then
  redis.call('HSET', target_head_key, 'copied', copied_count)
else
  redis.call('COPY', source_head_key, target_head_key, 'REPLACE')
end
return copied_count
