#!lua flags=allow-oom
-- Pauses or resumes a model's learning. Returns 1, or nil if the model does not exist.
local catalog_key, paused_key = unpack(KEYS)
-- Writes in every case, so that WAIT also covers an earlier attempt.
redis.call('SET', paused_key, 1)
local has_model = redis.call('EXISTS', catalog_key) == 1
if not (has_model and ARGV[1] == '1') then redis.call('DEL', paused_key) end
return has_model
