#!lua flags=allow-oom
-- Compare-and-swap of a model's catalog. An empty new_catalog deletes the model and KEYS[3..11].
-- KEYS[12], if given, is a head whose head_field must have expected_value. ARGV[14..] holds the
-- tables that become garbage. The script may run at the memory limit, because it allocates little
-- and deleting a model frees memory.
-- Returns 'done', or the check that failed: 'changed', 'conflict' or 'expired'.
-- Constants: EVENTS_CHANNEL, MAX_POLICY_HISTORY.
-- include _clock
-- include _idempotency
local catalog_key, garbage_key, records_key, timestamps_key, stream_key = unpack(KEYS, 1, 5)
local scores_key, policies_key, backlog_key, results_key, head_key = unpack(KEYS, 8, 12)
local name, old_catalog, new_catalog, staged_id, staged_original_id = unpack(ARGV, 1, 5)
local head_field, expected_value, records_json, last_entry_id = unpack(ARGV, 6, 9)
local removed_numbers, new_policy = cjson.decode(ARGV[10]), cjson.decode(ARGV[11])
local clears_backlog, clears_results = unpack(ARGV, 12, 13)

-- All checks precede the first write, because Redis does not roll a script back.
if (redis.call('GET', catalog_key) or '') ~= old_catalog then return 'changed' end
if head_key and (redis.call('HGET', head_key, head_field) or '0') ~= expected_value then
  return 'conflict'
end
if staged_id ~= '' and tonumber(redis.call('ZSCORE', garbage_key, staged_id) or 0) <= now then
  return 'expired'
end

redis.call('ZREM', garbage_key, staged_id, staged_original_id)
for index = 14, #ARGV do redis.call('ZADD', garbage_key, 0, ARGV[index]) end
if new_catalog == '' then
  redis.call('UNLINK', catalog_key, unpack(KEYS, 3, 11))
else
  redis.call('SET', catalog_key, new_catalog)
end
for _, number in ipairs(removed_numbers) do redis.call('HDEL', scores_key, number) end
if clears_backlog == '1' then redis.call('UNLINK', backlog_key) end
if clears_results == '1' then redis.call('UNLINK', results_key) end
if #new_policy > 0 then
  local revision, time, document = unpack(new_policy)
  local expired_revision = revision - MAX_POLICY_HISTORY
  redis.call('HDEL', policies_key, revision, expired_revision, expired_revision .. ':time')
  redis.call('HSET', policies_key, revision .. ':time', time)
  if document ~= '' then redis.call('HSET', policies_key, revision, document) end
end
-- A version that is restored from memory has learned these requests and stream entries.
store_records(records_key, timestamps_key, cjson.decode(records_json), now)
if last_entry_id ~= '' then
  redis.pcall('XTRIM', stream_key, 'MINID', last_entry_id)
  redis.pcall('XDEL', stream_key, last_entry_id)
end
-- The user may have no channels. The workers then poll.
redis.pcall('PUBLISH', EVENTS_CHANNEL, name)
return 'done'
