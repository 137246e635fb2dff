-- Returns the uid of the active version, or '', and the catalog, which is empty without a model.
local function get_active_uid(catalog_key)
  local text = redis.call('GET', catalog_key)
  if not text then return '', {} end
  local catalog = cjson.decode(text)
  for _, version in ipairs(catalog.versions) do
    if version.number == catalog.history[#catalog.history] then return version.uid, catalog end
  end
  return '', catalog
end

-- Returns a field of the catalog's running rollout, or ''.
local function get_rollout_field(catalog, field)
  local rollout = catalog.rollout
  return type(rollout) == 'table' and rollout.stop_reason == cjson.null and rollout[field] or ''
end
