#!lua flags=no-writes
-- Reads the buckets in KEYS in order, at least one, while their entries fit in max_bytes.
-- Returns how many it has read, and their entries as a serialized Change with zero-padded values.
-- The limit includes the padding, because Lua's string table degrades on long, similar strings.
local max_bytes = tonumber(ARGV[1])
local codes, lengths, values, packed_lengths = {}, {}, {}, {}
local bucket_count, count, codes_size, value_size = 0, 0, 0, 0
for _, key in ipairs(KEYS) do
  local fields = redis.call('HGETALL', key)
  local new_count, new_size = count, value_size
  for index = 1, #fields, 2 do
    local code, value = fields[index], fields[index + 1]
    new_count, codes_size = new_count + 1, codes_size + #code
    packed_lengths[#code] = packed_lengths[#code] or struct.pack('<I4', #code)
    codes[new_count], lengths[new_count], values[new_count] = code, packed_lengths[#code], value
    if #value > new_size then new_size = #value end
  end
  if bucket_count > 0 and codes_size + new_count * new_size > max_bytes then break end
  bucket_count, count, value_size = bucket_count + 1, new_count, new_size
end
for index = 1, count do
  if #values[index] < value_size then
    values[index] = values[index] .. string.rep('\0', value_size - #values[index])
  end
end
codes = table.concat(codes, '', 1, count)
local header = struct.pack('<I4I4I4I4I4I4', 0, count, value_size / 8, #codes, 0, 0)
return {bucket_count,
  header .. table.concat(values, '', 1, count) .. table.concat(lengths, '', 1, count) .. codes}
