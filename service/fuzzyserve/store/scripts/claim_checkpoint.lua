#!lua flags=allow-oom
-- Returns 1 if the table has an update that has been unsaved for interval_ms, or else nil.
-- The claim restarts the interval, so a failed checkpoint is retried one interval later.
-- include _clock
local head_key, interval_ms = KEYS[1], ARGV[1]
local unsaved_since = redis.call('HGET', head_key, 'unsaved_since')
if not unsaved_since or unsaved_since + interval_ms > now then return false end
redis.call('HSET', head_key, 'unsaved_since', now)
return true
