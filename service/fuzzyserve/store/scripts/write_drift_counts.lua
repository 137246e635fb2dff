#!lua
-- Sets fields of the drift hash, if no other writer has changed it since expected_token was read.
-- Constants: LIFETIME_SECONDS.
local drift_key, head_key, expected_token = KEYS[1], KEYS[2], ARGV[1]
-- The deletion of a table starts with this field, and nothing would delete a key written later.
if redis.call('HEXISTS', head_key, 'commit') == 0 then return 'deleted' end
if (redis.call('HGET', drift_key, 'token') or '') ~= expected_token then return 'conflict' end
redis.call('HSET', drift_key, unpack(ARGV, 2))
-- A worker of an earlier release would delete the table without this key.
redis.call('EXPIRE', drift_key, LIFETIME_SECONDS)
return 'done'
