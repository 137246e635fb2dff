-- Returns whether a rollout's backlog still has an entry.
local function has_backlog_entry(backlog_key, entry_id)
  return #redis.call('XRANGE', backlog_key, entry_id, entry_id) > 0
end

-- Removes an entry, and stores the totals that include it.
local function remove_backlog_entry(backlog_key, results_key, entry_id, totals)
  redis.call('XDEL', backlog_key, entry_id)
  redis.call('HSET', results_key, 'learning', totals)
end
