-- Applies a serialized Change whose entries are sorted by bucket. The buckets are the KEYS from
-- first_key on. bucket_indices is an array of uint32 offsets into those: the bucket of each deleted
-- code, then a (bucket, entry count) pair for each bucket.
local function apply_change(first_key, change, bucket_indices)
  local substring, decode = string.sub, struct.unpack
  local manifest_size, entry_count, column_count, codes_size, deletion_count, _, header_end =
    decode('<I4I4I4I4I4I4', change)
  local value_size, index_offset, bucket, count, code_length = 8 * column_count, 1
  local value_offset = header_end + manifest_size
  local lengths_start = value_offset + entry_count * value_size
  local length_offset = lengths_start + 4 * entry_count + codes_size
  local code_offset = length_offset + 4 * deletion_count
  for _ = 1, deletion_count do
    bucket, index_offset = decode('<I4', bucket_indices, index_offset)
    code_length, length_offset = decode('<I4', change, length_offset)
    local code = substring(change, code_offset, code_offset + code_length - 1)
    redis.call('HDEL', KEYS[first_key + bucket], code)
    code_offset = code_offset + code_length
  end
  length_offset, code_offset = lengths_start, lengths_start + 4 * entry_count
  local fields = {}
  while index_offset < #bucket_indices do
    bucket, count, index_offset = decode('<I4I4', bucket_indices, index_offset)
    for index = 1, 2 * count, 2 do
      code_length, length_offset = decode('<I4', change, length_offset)
      fields[index] = substring(change, code_offset, code_offset + code_length - 1)
      fields[index + 1] = substring(change, value_offset, value_offset + value_size - 1)
      code_offset, value_offset = code_offset + code_length, value_offset + value_size
    end
    -- unpack is limited by the size of Lua's stack.
    for first = 1, 2 * count, 1000 do
      local last = math.min(first + 999, 2 * count)
      redis.call('HSET', KEYS[first_key + bucket], unpack(fields, first, last))
    end
  end
end
