#!lua flags=allow-oom
-- Tries to acquire a model's writer lock. The first writer that fails reserves the next attempt.
-- Returns the fields of Lease, or nil on failure.
-- include _clock
-- include _catalog

-- A reservation expires unless its writer retries within this time.
local RESERVATION_MS = 50
-- Keeps the lock out of the append-only file, where each change would cost a disk write.
redis.set_repl(redis.REPL_NONE)
local lock_key, reservation_key, catalog_key, paused_key = unpack(KEYS)
local token, lease_ms = unpack(ARGV)
if (redis.call('GET', reservation_key) or token) ~= token then return false end
if not redis.call('SET', lock_key, token, 'NX', 'PX', lease_ms) then
  redis.call('SET', reservation_key, token, 'PX', RESERVATION_MS)
  return false
end
redis.call('DEL', reservation_key)
local active_uid, catalog = get_active_uid(catalog_key)
return {active_uid, now, redis.call('EXISTS', paused_key), get_rollout_field(catalog, 'id')}
