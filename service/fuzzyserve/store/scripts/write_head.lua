#!lua
-- Writes the head of a table that is not published yet. ARGV holds its fields and values.
redis.call('HSET', KEYS[1], unpack(ARGV))
