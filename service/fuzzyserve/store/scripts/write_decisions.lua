#!lua
-- Stores each record of ARGV[2..] at its key for ARGV[1] milliseconds, unless the key exists.
-- Returns the 0-based index and the stored record of each key that exists, alternately.
local existing = {}
for index, key in ipairs(KEYS) do
  local record = redis.call('SET', key, ARGV[1 + index], 'NX', 'GET', 'PX', ARGV[1])
  if record then
    existing[#existing + 1] = index - 1
    existing[#existing + 1] = record
  end
end
return existing
