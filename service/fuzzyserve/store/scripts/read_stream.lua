#!lua flags=allow-oom
-- Reads one entry of rules, or consecutive other entries, starting with the pending ones.
-- Entries can have any size, so the batch size starts at 1 and doubles.
-- Returns {{id, kind, body}, ...}, and 1 if more entries may follow.
-- Constants: EXAMPLE_FIELD, FEEDBACK_FIELD, RULES_FIELD.
-- include _consumer_group
local MAX_ENTRY_COUNT, MAX_BATCH_SIZE = 5000, 256
local stream_key, remaining_bytes, max_body_bytes = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])
if redis.call('EXISTS', stream_key) == 0 then return {{}, 0} end
redis.pcall('XGROUP', 'CREATE', stream_key, GROUP, 0)
local results, cursor, batch_size = {}, '0', 1
while true do
  local reply = redis.call(
    'XREADGROUP', 'GROUP', GROUP, CONSUMER, 'COUNT', batch_size, 'STREAMS', stream_key, cursor)
  local entries = reply and reply[1][2] or {}
  if #entries == 0 and cursor == '>' then return {results, 0} end
  cursor = (cursor == '>' or #entries == 0) and '>' or entries[#entries][1]
  batch_size = math.min(2 * batch_size, MAX_BATCH_SIZE)
  for _, entry in ipairs(entries) do
    local id, fields = unpack(entry)
    if fields then
      local kind, body = '', fields[2]
      for index = 1, #fields, 2 do
        local field = fields[index]
        if field == EXAMPLE_FIELD or field == FEEDBACK_FIELD or field == RULES_FIELD then
          kind, body = kind .. field, fields[index + 1]
        end
      end
      remaining_bytes = remaining_bytes - #body
      if #results > 0 and (kind == RULES_FIELD or remaining_bytes < 0) then return {results, 1} end
      results[#results + 1] = {id, kind, string.sub(body, 1, max_body_bytes + 1)}
      if kind == RULES_FIELD or #results == MAX_ENTRY_COUNT then return {results, 1} end
    else
      -- A producer has trimmed this pending entry from the stream.
      redis.call('XACK', stream_key, GROUP, id)
    end
  end
end
