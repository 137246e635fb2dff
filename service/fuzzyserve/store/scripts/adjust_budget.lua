#!lua flags=allow-oom
-- Adds byte_count, which may be negative, to the bytes of the records that expire in lifetime_ms.
-- The hash has a field for each period of period_ms, named by its end.
-- Returns the bytes in use, or nil if they would exceed max_bytes.
-- include _clock
local budget_key = KEYS[1]
local byte_count, max_bytes = tonumber(ARGV[1]), tonumber(ARGV[2])
local lifetime_ms, period_ms = tonumber(ARGV[3]), tonumber(ARGV[4])
local fields, used_bytes = redis.call('HGETALL', budget_key), 0
for index = 1, #fields, 2 do
  if tonumber(fields[index]) <= now then
    redis.call('HDEL', budget_key, fields[index])
  else
    used_bytes = used_bytes + fields[index + 1]
  end
end
if byte_count > 0 and used_bytes + byte_count > max_bytes then return false end
local period_end = string.format('%d', math.ceil((now + lifetime_ms) / period_ms) * period_ms)
if redis.call('HINCRBY', budget_key, period_end, ARGV[1]) == 0 then
  redis.call('HDEL', budget_key, period_end)
end
return used_bytes + byte_count
