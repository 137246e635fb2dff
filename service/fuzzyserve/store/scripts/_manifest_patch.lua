-- Merges a JSON object of manifest paths and values into the hash at patch_key.
local function merge_patch(patch_key, patch_json)
  for path, value in pairs(cjson.decode(patch_json)) do
    redis.call('HSET', patch_key, path, value)
  end
end
