-- Sessions and remembered facts. A script of its own; `sessions.py` beside this folder calls it.
-- ARGV: the operation, the time or '', the retention, the lease, and the operation's own arguments.
-- A session's name is its team and its id, with a line break between. No key that holds data has a TTL.

local FORMAT = '1'
local prefix, retention, lease = KEYS[1], tonumber(ARGV[3]), tonumber(ARGV[4])
local now = tonumber(ARGV[2])
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local format = redis.call('GET', prefix .. 'format')
if format and format ~= FORMAT then return { err = 'FORMAT ' .. format } end

local function holder(name)
  local lock = redis.call('HMGET', prefix .. 'session:' .. name, 'token', 'until')
  return lock[1], (tonumber(lock[2]) or 0) > now
end

local function place(created, name)
  local team, id = name:match('^(.*)\n(.*)$')
  return prefix .. 'team:' .. team, string.format('%015d', created) .. ' ' .. id
end

local function remove(name)
  local created = redis.call('HGET', prefix .. 'session:' .. name, 'created')
  if created then redis.call('ZREM', place(created, name)) end
  redis.call('UNLINK', prefix .. 'session:' .. name, prefix .. 'log:' .. name)
  redis.call('ZREM', prefix .. 'used', name)
end

local function describe(name)
  local info = redis.call('HMGET', prefix .. 'session:' .. name, 'agent', 'user', 'status', 'created', 'updated')
  local _, held = holder(name)
  if not info[1] or (not held and info[5] + retention <= now) then return false end
  if held then
    info[3] = 'running'
  elseif info[3] == 'running' then
    info[3] = 'interrupted'
  end
  return info
end

local function with_log(name)
  local info = describe(name)
  return info and { info, redis.call('LRANGE', prefix .. 'log:' .. name, 0, -1) }
end

local operations = {}

function operations.read(name, chunks)
  if chunks ~= '' then return with_log(name) end
  local info = describe(name)
  return info and { info, {} }
end

function operations.lock(name, token, may_make)
  local owner, held = holder(name)
  if held and owner ~= token then return 'busy' end
  local stored = with_log(name)
  if not stored then remove(name) end
  if stored or may_make ~= '' then
    redis.call('HSET', prefix .. 'session:' .. name, 'token', token, 'until', now + lease, 'updated', now)
    redis.call('ZADD', prefix .. 'used', now, name)
  end
  return stored
end

local function write(name, token, position, chunk, status, unlock, agent, user)
  local session, log = prefix .. 'session:' .. name, prefix .. 'log:' .. name
  local owner, length = holder(name), redis.call('LLEN', log)
  position = tonumber(position)
  -- A log that is too short has lost writes in a failover, and this chunk would make no sense after it.
  if (owner and owner ~= token) or length < position then
    if owner == token then redis.call('HSET', session, 'until', 0) end
    return 0
  end
  if chunk ~= '' and length == position then
    if position == 0 then
      redis.call('SET', prefix .. 'format', FORMAT)
      redis.call('HSET', session, 'agent', agent, 'user', user, 'created', now, 'token', token)
      local index, member = place(now, name)
      redis.call('ZADD', index, 0, member)
    end
    redis.call('RPUSH', log, chunk)
    redis.call('HSET', session, 'status', status, 'updated', now, 'until', unlock == '' and now + lease or 0)
    redis.call('ZADD', prefix .. 'used', now, name)
  elseif unlock ~= '' and owner then
    if length == 0 then remove(name) else redis.call('HSET', session, 'until', 0) end
  end
  return 1
end

function operations.write()
  local verdicts = {}
  for i = 5, #ARGV, 8 do verdicts[#verdicts + 1] = write(unpack(ARGV, i, i + 7)) end
  return verdicts
end

function operations.renew()
  for i = 5, #ARGV, 2 do
    local session = prefix .. 'session:' .. ARGV[i]
    local lock = redis.call('HMGET', session, 'token', 'until')
    if lock[1] == ARGV[i + 1] and lock[2] ~= '0' then redis.call('HSET', session, 'until', now + lease) end
  end
  return 1
end

function operations.cancel(name)
  local owner, held = holder(name)
  if held then redis.call('ZADD', prefix .. 'cancels', now, owner) end
  return 1
end

-- The tokens of all the turns that were lately asked to end, which are few.
function operations.cancels()
  redis.call('ZREMRANGEBYSCORE', prefix .. 'cancels', '-inf', now - math.max(lease, 10000))
  return redis.call('ZRANGE', prefix .. 'cancels', 0, -1)
end

function operations.delete(name)
  local _, held = holder(name)
  if held then return 'busy' end
  remove(name)
  return 1
end

function operations.page(team, before, limit)
  local found = {}
  while #found < tonumber(limit) do
    local members = redis.call('ZREVRANGEBYLEX', prefix .. 'team:' .. team, before, '-', 'LIMIT', 0, limit - #found)
    if #members == 0 then break end
    for _, member in ipairs(members) do
      local id = member:sub(17)
      local info = describe(team .. '\n' .. id)
      if info then found[#found + 1] = { id, info } end
      before = '(' .. member
    end
  end
  return found
end

function operations.facts(whose)
  return redis.call('HGETALL', prefix .. 'facts:' .. whose)
end

function operations.add_fact(whose, id, text, most)
  local facts = prefix .. 'facts:' .. whose
  if redis.call('HLEN', facts) - redis.call('HEXISTS', facts, id) >= tonumber(most) then return 0 end
  redis.call('SET', prefix .. 'format', FORMAT)
  redis.call('HSET', facts, id, string.format('%d', now) .. ' ' .. text)
  redis.call('ZADD', prefix .. 'fact_ages', now, id .. ' ' .. whose)
  return 1
end

function operations.delete_facts(whose, only)
  local facts, count = prefix .. 'facts:' .. whose, 0
  for _, id in ipairs(only == '' and redis.call('HKEYS', facts) or { only }) do
    count = count + redis.call('HDEL', facts, id)
    redis.call('ZREM', prefix .. 'fact_ages', id .. ' ' .. whose)
  end
  return count
end

-- Returns how many it removed.
function operations.sweep(fact_retention)
  local count = 0
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'used', '-inf', now - retention, 'LIMIT', 0, 200)) do
    local _, held = holder(name)
    if not held then
      remove(name)
      count = count + 1
    end
  end
  local old = redis.call('ZRANGEBYSCORE', prefix .. 'fact_ages', '-inf', now - fact_retention, 'LIMIT', 0, 200)
  for _, fact in ipairs(old) do
    local id, whose = fact:match('^(%S+) (.*)$')
    operations.delete_facts(whose, id)
  end
  return count + #old
end

return operations[ARGV[1]](unpack(ARGV, 5, math.min(#ARGV, 9)))
