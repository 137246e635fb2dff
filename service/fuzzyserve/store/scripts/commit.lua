#!lua
-- Atomically stores an update, appends it to the feed, stores its idempotency records and
-- acknowledges its stream entries. KEYS[14..] are the decisions that get feedback, and then the
-- buckets. ARGV[23..] holds the fields and values of the new head.
-- In a rollout, the active version's commit appends to the backlog, and the candidate's removes
-- from it. If is_deferred, apply_chunk must write the buckets and the patch later.
-- Returns 1, or nil on a write conflict.
-- Constants: COMMITS_CHANNEL.
-- include _clock
-- include _backlog
-- include _buckets
-- include _catalog
-- include _head
-- include _idempotency
-- include _acknowledgement
-- include _manifest_patch

-- The feed expires after the last commit, so that an idle model uses no memory for it.
local FEED_TTL_SECONDS = 300
-- The bytes of a feed entry in addition to its change, records, monitor update and patch.
local FEED_ENTRY_OVERHEAD = 100
-- Trimming more entries one by one would block Redis, so then only the new one is kept.
local MAX_TRIM_COUNT = 10000

local catalog_key, head_key, feed_key, patch_key = unpack(KEYS, 1, 4)
local records_key, timestamps_key, stream_key, dead_letters_key, paused_key = unpack(KEYS, 5, 9)
local scores_key, _, backlog_key, results_key = unpack(KEYS, 10, 13)
local name, active_uid, parent_id, split_count = unpack(ARGV, 1, 4)
local commit_id, revision, max_feed_bytes = unpack(ARGV, 5, 7)
local records_json, acknowledgement_json, has_examples, monitor_update = unpack(ARGV, 8, 11)
local is_deferred, patch_json, change, bucket_indices = unpack(ARGV, 12, 15)
local feedback, scores = cjson.decode(ARGV[16]), cjson.decode(ARGV[17])
local rollout_id, mirrored_update, backlog_entry_id, rollout_totals = unpack(ARGV, 19, 22)
local records = cjson.decode(records_json)
local entry_ids, rejections = unpack(cjson.decode(acknowledgement_json))

-- All checks precede the first write, because Redis does not roll a script back.
local stored_uid, catalog = get_active_uid(catalog_key)
if stored_uid ~= active_uid or get_rollout_field(catalog, 'id') ~= rollout_id then return false end
local is_from_backlog = backlog_entry_id ~= ''
if is_from_backlog and not has_backlog_entry(backlog_key, backlog_entry_id) then return false end
if has_examples == '1' and not is_from_backlog and redis.call('EXISTS', paused_key) == 1 then
  return false
end
if not is_head_unchanged(head_key, parent_id, split_count) then return false end
if not are_pending(stream_key, entry_ids) then return false end
for _, record in ipairs(records) do
  if redis.call('HEXISTS', records_key, record[1]) == 1 then return false end
end
for index, item in ipairs(feedback) do
  if redis.call('STRLEN', KEYS[13 + index]) ~= item[1] then return false end
end

local entry_bytes = #change + #records_json + #monitor_update + #patch_json + FEED_ENTRY_OVERHEAD
local feed_bytes = entry_bytes +
  redis.call('EXISTS', feed_key) * (redis.call('HGET', head_key, 'feed_bytes') or 0)
redis.call('XADD', feed_key, revision .. '-0', 'change', change, 'receipts', records_json,
  'id', commit_id, 'parent', parent_id, 'monitor', monitor_update, 'patch', patch_json,
  'content', ARGV[18])
local trim_count = 0
while feed_bytes > tonumber(max_feed_bytes) and redis.call('XLEN', feed_key) > 1 do
  trim_count = trim_count + 1
  if trim_count > MAX_TRIM_COUNT then
    redis.call('XTRIM', feed_key, 'MAXLEN', 1)
    feed_bytes = entry_bytes
    break
  end
  local oldest_id, fields = unpack(redis.call('XRANGE', feed_key, '-', '+', 'COUNT', 1)[1])
  redis.call('XDEL', feed_key, oldest_id)
  -- The values of 'change' and 'receipts', and of 'monitor' and 'patch', which format 2 lacks.
  feed_bytes = feed_bytes - #fields[2] - #fields[4] - #(fields[10] or '') - #(fields[12] or '') -
    FEED_ENTRY_OVERHEAD
end
redis.call('EXPIRE', feed_key, FEED_TTL_SECONDS)
if is_deferred == '1' then
  redis.call('HSET', head_key, 'pending_change', change, 'pending_patch', patch_json)
else
  apply_change(14 + #feedback, change, bucket_indices)
  merge_patch(patch_key, patch_json)
end
redis.call('HSET', head_key, 'feed_bytes', feed_bytes, unpack(ARGV, 23))
redis.call('HSETNX', head_key, 'unsaved_since', now)
store_records(records_key, timestamps_key, records, now)
for index, item in ipairs(feedback) do redis.call('APPEND', KEYS[13 + index], item[2]) end
for number, totals in pairs(scores) do redis.call('HSET', scores_key, number, totals) end
acknowledge_entries(stream_key, dead_letters_key, entry_ids, rejections)
if mirrored_update ~= '' then redis.call('XADD', backlog_key, '*', 'update', mirrored_update) end
if is_from_backlog then
  remove_backlog_entry(backlog_key, results_key, backlog_entry_id, rollout_totals)
end
-- The user may have no channels. The workers then poll.
redis.pcall('PUBLISH', COMMITS_CHANNEL, name)
return true
