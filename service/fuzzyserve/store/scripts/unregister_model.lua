#!lua flags=allow-oom
-- Removes a model's name, unless it has been registered again since token was read.
local models_key, name, token = KEYS[1], ARGV[1], ARGV[2]
if redis.call('HGET', models_key, name) == token then redis.call('HDEL', models_key, name) end
