-- Sessions and remembered facts. It is a script of its own, which `redis/sessions.py` calls.
--
-- ARGV: the operation, the time or '', the retention, the lease, and the operation's own arguments. Times
-- are milliseconds. A session's NAME is its team and its id, and a USER is a team and a user's name, each
-- with a line break between. The keys are:
--   session:NAME  a hash of agent, user, status, created and updated, and of the lock's token and `until`
--   log:NAME      the list of its chunks
--   team:TEAM     an index of a team's sessions, in the order of its members: the time of creation in 15
--                 digits, a space and the id
--   used          every session, scored by its last use
--   cancels       the tokens of turns that were asked to end, scored by when
--   facts:USER    a hash of 'TIME TEXT' by the fact's id; `fact_ages` scores each 'ID USER' by its time
--
-- Invariants:
-- * Only the token that last locked a session can write to it, even after its lease has run out.
-- * A chunk is appended only at the position that its writer names, so a write that is repeated applies once.
-- * No key has a TTL. What has expired is not read, and `sweep` removes it.

local FORMAT = '1'
local ID_IN_MEMBER = 17 -- where the id begins in a member of a team's index
local FIRST_ARGUMENT = 5 -- of the operation's own
local MAX_NAMED_ARGUMENTS = 5 -- an operation reads any more from ARGV itself
local ARGUMENTS_A_WRITE = 8
local MIN_CANCEL_LASTS = 10000
local SWEPT_AT_ONCE = 200

local prefix = KEYS[1]
local retention = tonumber(ARGV[3])
local lease = tonumber(ARGV[4])

local now = tonumber(ARGV[2]) -- only a test's clock gives it
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local format = redis.call('GET', prefix .. 'format')
if format and format ~= FORMAT then return { err = 'FORMAT ' .. format } end

-- Returns the token that last locked a session, or false, and whether that lock is still in force.
local function read_lock(name)
  local token, locked_until = unpack(redis.call('HMGET', prefix .. 'session:' .. name, 'token', 'until'))
  return token, (tonumber(locked_until) or 0) > now
end

-- Returns the key of a session's index, and its member there.
local function index_entry(name, created)
  local team, id = name:match('^(.*)\n(.*)$')
  return prefix .. 'team:' .. team, string.format('%015d', created) .. ' ' .. id
end

local function remove(name)
  local created = redis.call('HGET', prefix .. 'session:' .. name, 'created')
  if created then redis.call('ZREM', index_entry(name, created)) end
  redis.call('UNLINK', prefix .. 'session:' .. name, prefix .. 'log:' .. name)
  redis.call('ZREM', prefix .. 'used', name)
end

-- Returns { agent, user, status, created, updated }, or false if there is no such session or it has expired.
local function describe(name)
  local agent, user, status, created, updated =
    unpack(redis.call('HMGET', prefix .. 'session:' .. name, 'agent', 'user', 'status', 'created', 'updated'))
  local _, is_locked = read_lock(name)
  if not agent then return false end
  if not is_locked and updated + retention <= now then return false end
  if is_locked then
    status = 'running'
  elseif status == 'running' then
    status = 'interrupted'
  end
  return { agent, user, status, created, updated }
end

-- Returns { description, chunks }, or false. The chunks are left out unless `with_log`.
local function read(name, with_log)
  local info = describe(name)
  if not info then return false end
  if not with_log then return { info, {} } end
  return { info, redis.call('LRANGE', prefix .. 'log:' .. name, 0, -1) }
end

local function create(name, token, agent, user)
  local session = prefix .. 'session:' .. name
  redis.call('SET', prefix .. 'format', FORMAT)
  redis.call('HSET', session, 'agent', agent, 'user', user, 'created', now, 'token', token)
  local index, member = index_entry(name, now)
  redis.call('ZADD', index, 0, member)
end

-- Applies one `Write`. Returns 1 if it is accepted, now or before, and 0 if it is rejected.
local function write(name, token, position, chunk, status, unlock, agent, user)
  local session = prefix .. 'session:' .. name
  local log = prefix .. 'log:' .. name
  local owner = read_lock(name)
  local length = redis.call('LLEN', log)
  position = tonumber(position)

  local is_taken_over = owner and owner ~= token
  -- A log that is too short has lost writes in a failover, and this chunk would make no sense after it.
  if is_taken_over or length < position then
    if owner == token then redis.call('HSET', session, 'until', 0) end
    return 0
  end

  if chunk ~= '' and length == position then
    if position == 0 then create(name, token, agent, user) end
    local locked_until = now + lease
    if unlock ~= '' then locked_until = 0 end
    redis.call('RPUSH', log, chunk)
    redis.call('HSET', session, 'status', status, 'updated', now, 'until', locked_until)
    redis.call('ZADD', prefix .. 'used', now, name)
  elseif unlock ~= '' and owner then
    if length == 0 then
      remove(name) -- it was locked, and never written to
    else
      redis.call('HSET', session, 'until', 0)
    end
  end
  return 1
end

local operations = {}

function operations.read(name, chunks)
  return read(name, chunks ~= '')
end

-- Returns 'busy', or else what `read` does. A name with no session is locked only if `may_make`.
function operations.lock(name, token, may_make)
  local owner, is_locked = read_lock(name)
  if is_locked and owner ~= token then return 'busy' end
  local stored = read(name, true)
  if not stored then remove(name) end -- it may have expired, and not been swept yet
  if stored or may_make ~= '' then
    redis.call('HSET', prefix .. 'session:' .. name, 'token', token, 'until', now + lease, 'updated', now)
    redis.call('ZADD', prefix .. 'used', now, name)
  end
  return stored
end

-- Takes any number of writes, and returns whether each was accepted.
function operations.write()
  local accepted = {}
  for i = FIRST_ARGUMENT, #ARGV, ARGUMENTS_A_WRITE do
    accepted[#accepted + 1] = write(unpack(ARGV, i, i + ARGUMENTS_A_WRITE - 1))
  end
  return accepted
end

-- Takes names and tokens in turn, and renews each lock that its token has not unlocked or lost.
function operations.renew()
  for i = FIRST_ARGUMENT, #ARGV, 2 do
    local session = prefix .. 'session:' .. ARGV[i]
    local owner, locked_until = unpack(redis.call('HMGET', session, 'token', 'until'))
    if owner == ARGV[i + 1] and locked_until ~= '0' then redis.call('HSET', session, 'until', now + lease) end
  end
  return 1
end

function operations.cancel(name)
  local owner, is_locked = read_lock(name)
  if is_locked then redis.call('ZADD', prefix .. 'cancels', now, owner) end
  return 1
end

-- Returns the tokens of all the turns that were lately asked to end, which are few.
function operations.cancels()
  redis.call('ZREMRANGEBYSCORE', prefix .. 'cancels', '-inf', now - math.max(lease, MIN_CANCEL_LASTS))
  return redis.call('ZRANGE', prefix .. 'cancels', 0, -1)
end

function operations.delete(name)
  local _, is_locked = read_lock(name)
  if is_locked then return 'busy' end
  remove(name)
  return 1
end

-- Returns up to `limit` of { id, description }, the newest first. It reads on past expired sessions.
function operations.page(team, before, limit)
  local index = prefix .. 'team:' .. team
  local found = {}
  while #found < tonumber(limit) do
    local members = redis.call('ZREVRANGEBYLEX', index, before, '-', 'LIMIT', 0, limit - #found)
    if #members == 0 then break end
    for _, member in ipairs(members) do
      local id = member:sub(ID_IN_MEMBER)
      local info = describe(team .. '\n' .. id)
      if info then found[#found + 1] = { id, info } end
      before = '(' .. member
    end
  end
  return found
end

function operations.facts(user)
  return redis.call('HGETALL', prefix .. 'facts:' .. user)
end

-- Returns 0, and adds nothing, if the user has `max_facts` others.
function operations.add_fact(user, id, text, max_facts)
  local facts = prefix .. 'facts:' .. user
  local others = redis.call('HLEN', facts) - redis.call('HEXISTS', facts, id)
  if others >= tonumber(max_facts) then return 0 end
  redis.call('SET', prefix .. 'format', FORMAT)
  redis.call('HSET', facts, id, string.format('%d', now) .. ' ' .. text)
  redis.call('ZADD', prefix .. 'fact_ages', now, id .. ' ' .. user)
  return 1
end

-- Deletes one fact, or all of the user's if `only_id` is ''. Returns how many it deleted.
function operations.delete_facts(user, only_id)
  local facts = prefix .. 'facts:' .. user
  local ids = { only_id }
  if only_id == '' then ids = redis.call('HKEYS', facts) end
  local count = 0
  for _, id in ipairs(ids) do
    count = count + redis.call('HDEL', facts, id)
    redis.call('ZREM', prefix .. 'fact_ages', id .. ' ' .. user)
  end
  return count
end

-- Returns some members of a sorted set of times, which are at least `age` old.
local function older_than(key, age)
  return redis.call('ZRANGEBYSCORE', prefix .. key, '-inf', now - age, 'LIMIT', 0, SWEPT_AT_ONCE)
end

-- Removes some of the sessions and facts that have expired, and returns how many.
function operations.sweep(fact_retention)
  local count = 0
  for _, name in ipairs(older_than('used', retention)) do
    local _, is_locked = read_lock(name)
    if not is_locked then
      remove(name)
      count = count + 1
    end
  end
  for _, fact in ipairs(older_than('fact_ages', fact_retention)) do
    local id, user = fact:match('^(%S+) (.*)$')
    operations.delete_facts(user, id)
    count = count + 1
  end
  return count
end

local last_named = math.min(#ARGV, FIRST_ARGUMENT + MAX_NAMED_ARGUMENTS - 1)
return operations[ARGV[1]](unpack(ARGV, FIRST_ARGUMENT, last_named))
