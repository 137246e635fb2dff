#!lua flags=allow-oom
-- Stores a worker's status, and removes workers with an expired lease if may_prune is '1'.
-- Returns the time of its previous heartbeat, or 0, and that of this one.
-- Constants: LEASE_MS.
-- include _clock
-- Keeps heartbeats out of the append-only file, which they would fill on an idle server.
redis.set_repl(redis.REPL_REPLICA)
local workers_key = KEYS[1]
local worker_id, status_json, may_prune = unpack(ARGV)
local previous_time = string.match(redis.call('HGET', workers_key, worker_id) or '0', '^%d+')
redis.call('HSET', workers_key, worker_id, now .. ' ' .. status_json)
if may_prune == '1' then
  local fields = redis.call('HGETALL', workers_key)
  for index = 1, #fields, 2 do
    if tonumber(string.match(fields[index + 1], '^%d+')) + LEASE_MS < now then
      redis.call('HDEL', workers_key, fields[index])
    end
  end
end
return {tonumber(previous_time), now}
