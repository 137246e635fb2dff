#!lua flags=no-writes
-- Returns the members of the garbage set whose lease has expired.
-- include _clock
local garbage_key = KEYS[1]
return redis.call('ZRANGEBYSCORE', garbage_key, '-inf', now)
