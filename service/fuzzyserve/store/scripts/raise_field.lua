#!lua flags=allow-oom
-- Sets a hash field to the greater of its number and ARGV[2], and returns that.
local key, field, value = KEYS[1], ARGV[1], ARGV[2]
local stored_value = redis.call('HGET', key, field)
if stored_value and tonumber(stored_value) > tonumber(value) then value = stored_value end
redis.call('HSET', key, field, value)
return value
