#!lua flags=no-writes
-- Returns the fields of ModelState. Those of the head describe head_key, whichever version is active.
-- include _clock
-- include _catalog
local catalog_key, garbage_key, head_key = unpack(KEYS)
local active_uid, catalog = get_active_uid(catalog_key)
local head = redis.call('HMGET', head_key, 'commit', 'revision', 'unsaved_since')
return {active_uid, catalog.last_number or 0, redis.call('ZCOUNT', garbage_key, '-inf', now),
  head[1] or '', tonumber(head[2]) or 0, head[3] and now - head[3] or -1, catalog.policy_time or 0,
  get_rollout_field(catalog, 'change_id'), type(catalog.rollout) == 'table' and 1 or 0}
