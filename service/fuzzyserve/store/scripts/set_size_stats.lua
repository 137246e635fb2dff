#!lua flags=allow-oom
-- Stores the size statistics of commit_id, unless a later commit exists.
local head_key, commit_id, sizes_json = KEYS[1], ARGV[1], ARGV[2]
if redis.call('HGET', head_key, 'commit') == commit_id then
  redis.call('HSET', head_key, 'sizes', sizes_json)
end
