#!lua flags=allow-oom
-- ZADD on the garbage set. Unlike the plain command, it also runs at the memory limit.
return redis.call('ZADD', KEYS[1], unpack(ARGV))
