#!lua flags=allow-oom
-- Releases the writer lock if token still holds it. Like acquire_lock, it is not replicated.
redis.set_repl(redis.REPL_NONE)
local lock_key, token = KEYS[1], ARGV[1]
if redis.call('GET', lock_key) == token then redis.call('DEL', lock_key) end
