#!lua flags=allow-oom
-- Sends the replicas a write without effect, so that WAIT on this connection covers all before it.
redis.set_repl(redis.REPL_REPLICA)
redis.call('SET', KEYS[1], 1, 'PX', 1000)
redis.call('DEL', KEYS[1])
