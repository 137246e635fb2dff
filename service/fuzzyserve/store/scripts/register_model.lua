#!lua flags=allow-oom
-- Lists a model's name with a new token. Returns 1, or nil if the list is full.
-- Constants: MAX_MODELS.
local models_key, name, token = KEYS[1], ARGV[1], ARGV[2]
local is_new = redis.call('HEXISTS', models_key, name) == 0
if is_new and redis.call('HLEN', models_key) >= MAX_MODELS then return false end
redis.call('HSET', models_key, name, token)
return true
