-- include _consumer_group
local MAX_DEAD_LETTER_COUNT, MAX_DEAD_LETTER_BYTES = 10000, 256 * 1024 * 1024

-- Entries are acknowledged in order, so if the first id is pending, all of them are.
local function are_pending(stream_key, ids)
  return #ids == 0 or #redis.pcall('XPENDING', stream_key, GROUP, ids[1], ids[1], 1) == 1
end

-- Acknowledges and deletes the entries. Each rejection (id, error, field) becomes a dead letter.
local function acknowledge_entries(stream_key, dead_letters_key, ids, rejections)
  for _, rejection in ipairs(rejections) do
    local fields = {'entry', rejection[1], 'error', rejection[2], 'field', rejection[3]}
    local entry = redis.call('XRANGE', stream_key, rejection[1], rejection[1])[1]
    for index, text in ipairs(entry and entry[2] or {}) do
      -- unpack is limited by the size of Lua's stack.
      if index > 1000 then break end
      fields[#fields + 1] = text
    end
    redis.pcall('XADD', dead_letters_key, 'MAXLEN', MAX_DEAD_LETTER_COUNT, '*', unpack(fields))
  end
  while #rejections > 0 do
    local size = redis.pcall('MEMORY', 'USAGE', dead_letters_key, 'SAMPLES', 0)
    if type(size) ~= 'number' or size <= MAX_DEAD_LETTER_BYTES then break end
    local count = redis.call('XLEN', dead_letters_key)
    if count <= 1 then break end
    redis.call('XTRIM', dead_letters_key, 'MAXLEN', math.floor(0.9 * count))
  end
  for first = 1, #ids, 1000 do
    local last = math.min(first + 999, #ids)
    redis.call('XACK', stream_key, GROUP, unpack(ids, first, last))
    redis.call('XDEL', stream_key, unpack(ids, first, last))
  end
end
