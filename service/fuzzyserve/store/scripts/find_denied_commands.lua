#!lua flags=no-writes
-- Returns the commands that scripts need and that this user may not run on the key ARGV[1].
-- Redis does not roll a script back, so a denial between two writes would corrupt a table.
local key, denied = ARGV[1], {}
local commands = {
  {'APPEND', key, 1}, {'PTTL', key}, {'STRLEN', key},
  {'COPY', key, key}, {'DEL', key}, {'EXISTS', key}, {'EXPIRE', key, 1}, {'GET', key},
  {'HDEL', key, 1}, {'HEXISTS', key, 1}, {'HGET', key, 1}, {'HGETALL', key},
  {'HINCRBY', key, 1, 1}, {'HLEN', key}, {'HMGET', key, 1}, {'HSET', key, 1, 1},
  {'HSETNX', key, 1, 1}, {'LINDEX', key, 0}, {'LLEN', key}, {'LPOP', key}, {'RPUSH', key, 1},
  {'SET', key, 1}, {'TIME'}, {'UNLINK', key}, {'XACK', key, 1, 1}, {'XADD', key, '*', 1, 1},
  {'XDEL', key, 1}, {'XGROUP', 'CREATE', key, 1, 0}, {'XLEN', key}, {'XPENDING', key, 1},
  {'XRANGE', key, 0, 0}, {'XREADGROUP', 'GROUP', 1, 1, 'STREAMS', key, 0},
  {'XTRIM', key, 'MAXLEN', 1}, {'ZADD', key, 1, 1}, {'ZCOUNT', key, 0, 0},
  {'ZRANGEBYSCORE', key, 0, 0}, {'ZREM', key, 1}, {'ZSCORE', key, 1},
}
for _, command in ipairs(commands) do
  if not redis.acl_check_cmd(unpack(command)) then denied[#denied + 1] = command[1] end
end
return denied
