#!lua flags=allow-oom
-- Deletes KEYS[2..], the last buckets that copy_buckets has written, unless it has written more.
local head_key, expected_count = KEYS[1], ARGV[1]
if redis.call('HGET', head_key, 'copied') ~= expected_count then return end
redis.call('UNLINK', unpack(KEYS, 2))
if redis.call('HINCRBY', head_key, 'copied', 1 - #KEYS) == 0 then redis.call('UNLINK', head_key) end
