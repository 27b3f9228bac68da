-- Approvals, the audit log and the register. A script of its own; `oversight.py` beside this folder calls it.
-- ARGV: the operation, and its arguments. No key but `leader` has a TTL.
-- The indexes `due` and `pending` are ordered by their members: a time of 15 digits, a space and a name.

local FORMAT = '1'
local prefix = KEYS[1]

local format = redis.call('GET', prefix .. 'format')
if format and format ~= FORMAT then return { err = 'FORMAT ' .. format } end

-- From ARGV[first] on: a shelf and an entry, in turns. An entry that is sent twice is kept once.
local function append(most, first)
  redis.call('SET', prefix .. 'format', FORMAT)
  for i = first, #ARGV, 2 do
    local shelf = prefix .. 'audit:' .. ARGV[i]
    redis.call('ZADD', shelf, 'NX', redis.call('INCR', prefix .. 'audit_number'), ARGV[i + 1])
    redis.call('ZREMRANGEBYRANK', shelf, 0, -1 - most)
  end
  return 1
end

local operations = {}

function operations.read(name)
  return redis.call('HGET', prefix .. 'approval:' .. name, 'data')
end

function operations.swap(expected, name, revision, team, pending, due, data, most_pending, most_entries)
  local key, counts = prefix .. 'approval:' .. name, prefix .. 'counts'
  local old = redis.call('HMGET', key, 'revision', 'team', 'due')
  if (old[1] or '') ~= expected then return 0 end
  if pending == '1' and tonumber(redis.call('HGET', counts, team) or 0) >= tonumber(most_pending) then return 'full' end
  -- First, since a Redis that is out of memory refuses only a script's first write.
  append(tonumber(most_entries), 11)
  if old[1] then
    redis.call('ZREM', prefix .. 'due', old[3] .. ' ' .. name)
    local was_pending = redis.call('ZREM', prefix .. 'pending', old[3] .. ' ' .. name) == 1
    if was_pending and redis.call('HINCRBY', counts, old[2], -1) <= 0 then redis.call('HDEL', counts, old[2]) end
    redis.call('UNLINK', key)
  end
  if data == '' then return 1 end
  redis.call('HSET', key, 'revision', revision, 'team', team, 'due', due, 'data', data)
  redis.call('ZADD', prefix .. 'due', 0, due .. ' ' .. name)
  if pending == '1' then
    redis.call('ZADD', prefix .. 'pending', 0, due .. ' ' .. name)
    redis.call('HINCRBY', counts, team, 1)
  end
  return 1
end

function operations.page(index, from, to, limit, most_bytes)
  local page, size = {}, 0
  for _, member in ipairs(redis.call('ZRANGEBYLEX', prefix .. index, from, to, 'LIMIT', 0, limit)) do
    local data = operations.read(member:sub(17))
    if data then page[#page + 1], size = data, size + #data end
    if size >= tonumber(most_bytes) then break end
  end
  return page
end

function operations.counts()
  return redis.call('HGETALL', prefix .. 'counts')
end

function operations.append(most)
  return append(tonumber(most), 3)
end

function operations.lines(before, limit, ...)
  local found = {}
  for i, shelf in ipairs({ ... }) do
    found[i] = redis.call('ZREVRANGEBYSCORE', prefix .. 'audit:' .. shelf, '(' .. before, '-inf', 'WITHSCORES', 'LIMIT', 0, limit)
  end
  return found
end

function operations.register(known)
  local version = redis.call('GET', prefix .. 'register_version') or 'none'
  return { version, version == known and {} or redis.call('HGETALL', prefix .. 'register') }
end

function operations.enter(name, old, new, version, most_entries)
  local key = prefix .. 'register'
  if (redis.call('HGET', key, name) or '') ~= old then return 0 end
  append(tonumber(most_entries), 7)
  if new == '' then redis.call('HDEL', key, name) else redis.call('HSET', key, name, new) end
  redis.call('SET', prefix .. 'register_version', version)
  return 1
end

function operations.lead(process, milliseconds)
  local key = prefix .. 'leader'
  if (redis.call('GET', key) or process) ~= process then return 0 end
  if milliseconds == '0' then redis.call('DEL', key) else redis.call('SET', key, process, 'PX', milliseconds) end
  return 1
end

return operations[ARGV[1]](unpack(ARGV, 2, math.min(#ARGV, 10)))
