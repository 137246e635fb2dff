#!lua
-- Adds to the counts of a rollout, unless the catalog no longer has it.
-- include _catalog
local catalog_key, results_key = unpack(KEYS)
local rollout_id, increments = unpack(ARGV)
local _, catalog = get_active_uid(catalog_key)
if type(catalog.rollout) ~= 'table' or catalog.rollout.id ~= rollout_id then return false end
for field, increment in pairs(cjson.decode(increments)) do
  redis.call('HINCRBY', results_key, field, increment)
end
return true
