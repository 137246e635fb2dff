local RECORD_TTL_MS, MAX_RECORD_COUNT = 24 * 3600 * 1000, 1000000

-- Stores (key, value) pairs, and evicts records that are expired or exceed MAX_RECORD_COUNT.
-- The list at timestamps_key holds 'TIMESTAMP KEY' for each record, oldest first.
local function store_records(records_key, timestamps_key, records, now)
  for _, record in ipairs(records) do
    if redis.call('HSETNX', records_key, record[1], record[2]) == 1 then
      redis.call('RPUSH', timestamps_key, now .. ' ' .. record[1])
    end
  end
  for _ = 1, #records + 100 do
    local oldest = redis.call('LINDEX', timestamps_key, 0) or ''
    local timestamp, key = string.match(oldest, '(%d+) (.+)')
    if not timestamp then return end
    local is_expired = tonumber(timestamp) <= now - RECORD_TTL_MS
    if not is_expired and redis.call('LLEN', timestamps_key) <= MAX_RECORD_COUNT then return end
    redis.call('LPOP', timestamps_key)
    redis.call('HDEL', records_key, key)
  end
end
