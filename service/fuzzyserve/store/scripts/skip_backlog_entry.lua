#!lua flags=allow-oom
-- Removes an entry from a rollout's backlog. Returns nil if another writer has removed it.
-- include _backlog
local backlog_key, results_key = unpack(KEYS)
local entry_id, totals = unpack(ARGV)
if not has_backlog_entry(backlog_key, entry_id) then return false end
remove_backlog_entry(backlog_key, results_key, entry_id, totals)
return true
