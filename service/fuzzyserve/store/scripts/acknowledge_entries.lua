#!lua flags=allow-oom
-- Acknowledges stream entries without a commit, unless another writer has acknowledged them.
-- include _acknowledgement
local stream_key, dead_letters_key = unpack(KEYS)
local ids, rejections = unpack(cjson.decode(ARGV[1]))
if are_pending(stream_key, ids) then
  acknowledge_entries(stream_key, dead_letters_key, ids, rejections)
end
