#!lua flags=allow-oom
-- Deletes a record, and returns its size and its remaining lifetime in milliseconds.
local size, lifetime_ms = redis.call('STRLEN', KEYS[1]), redis.call('PTTL', KEYS[1])
redis.call('DEL', KEYS[1])
return {size, lifetime_ms}
