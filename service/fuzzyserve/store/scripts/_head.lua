-- Whether the table still has the commit id and the split count that the writer last read,
-- and no update that is still being applied.
local function is_head_unchanged(head_key, expected_commit, expected_splits)
  local actual = redis.call('HMGET', head_key, 'commit', 'splits', 'pending_chunks')
  return actual[1] == expected_commit and (actual[2] or '0') == expected_splits and
    (actual[3] or '0') == '0'
end
