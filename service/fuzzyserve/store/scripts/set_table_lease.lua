#!lua flags=allow-oom
-- Starts or renews the lease on an unpublished table and its original.
-- Returns 0 if mode is 'renew' and the lease has expired, otherwise 1.
-- include _clock
local LEASE_MS = 15000
local garbage_key = KEYS[1]
local table_id, mode, original_id = unpack(ARGV)
if mode == 'renew' and tonumber(redis.call('ZSCORE', garbage_key, table_id) or 0) <= now then
  return 0
end
local expiry = now + LEASE_MS
redis.call('ZADD', garbage_key, expiry, table_id, expiry, original_id)
return 1
