#!lua flags=allow-oom
-- Records that a checkpoint holds all of a table's updates, unless a later commit exists.
local head_key, commit_id = KEYS[1], ARGV[1]
if redis.call('HGET', head_key, 'commit') == commit_id then
  redis.call('HDEL', head_key, 'unsaved_since')
end
