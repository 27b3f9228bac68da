-- Approvals, the audit log, and issued keys and grants. It is a script of its own, which
-- `redis/oversight.py` calls. `OversightStore` says what each operation does.
--
-- ARGV: the operation, and its arguments. The keys are:
--   approval:NAME     a hash of an approval's revision, team, due and data
--   due, pending      indexes of all approvals and of pending ones, in the order of their members: a time
--                     of 15 digits, a space and a name
--   counts            how many approvals are pending, by team
--   audit:CATEGORY    entries, scored by their numbers, which come from `audit_number`
--   register          issued keys and grants by name; `register_version` changes with every write to it
--   leader            the process that leads
--
-- Invariants:
-- * A change and its entries of the audit log are written together, or neither is.
-- * No key but `leader` has a TTL.

local FORMAT = '1'
local NAME_IN_MEMBER = 17 -- where the name begins in a member of an index
local MAX_NAMED_ARGUMENTS = 9 -- an operation reads any more from ARGV itself

local prefix = KEYS[1]

local format = redis.call('GET', prefix .. 'format')
if format and format ~= FORMAT then return { err = 'FORMAT ' .. format } end

-- Appends the entries in ARGV from `first` on, each after its category. An entry that is sent twice is kept
-- once. Each category keeps its newest `max_entries`.
local function append_audit(max_entries, first)
  redis.call('SET', prefix .. 'format', FORMAT)
  for i = first, #ARGV, 2 do
    local category = prefix .. 'audit:' .. ARGV[i]
    local number = redis.call('INCR', prefix .. 'audit_number')
    redis.call('ZADD', category, 'NX', number, ARGV[i + 1])
    redis.call('ZREMRANGEBYRANK', category, 0, -1 - tonumber(max_entries))
  end
end

local function remove_approval(name, team, due)
  local member = due .. ' ' .. name
  redis.call('ZREM', prefix .. 'due', member)
  local was_pending = redis.call('ZREM', prefix .. 'pending', member) == 1
  if was_pending then
    local still_pending = redis.call('HINCRBY', prefix .. 'counts', team, -1)
    if still_pending <= 0 then redis.call('HDEL', prefix .. 'counts', team) end
  end
  redis.call('UNLINK', prefix .. 'approval:' .. name)
end

local function add_approval(name, revision, team, is_pending, due, data)
  local member = due .. ' ' .. name
  local key = prefix .. 'approval:' .. name
  redis.call('HSET', key, 'revision', revision, 'team', team, 'due', due, 'data', data)
  redis.call('ZADD', prefix .. 'due', 0, member)
  if is_pending then
    redis.call('ZADD', prefix .. 'pending', 0, member)
    redis.call('HINCRBY', prefix .. 'counts', team, 1)
  end
end

local operations = {}

function operations.read_approval(name)
  return redis.call('HGET', prefix .. 'approval:' .. name, 'data')
end

-- Returns 1, or 0 if the stored revision is not the expected one, or 'full'.
function operations.swap_approval(
  expected, name, revision, team, pending, due, data, max_pending, max_entries
)
  local old_revision, old_team, old_due =
    unpack(redis.call('HMGET', prefix .. 'approval:' .. name, 'revision', 'team', 'due'))
  if (old_revision or '') ~= expected then return 0 end
  local is_pending = pending == '1'
  if is_pending then
    local count = tonumber(redis.call('HGET', prefix .. 'counts', team) or 0)
    if count >= tonumber(max_pending) then return 'full' end
  end
  -- The log comes first, since a Redis that is out of memory refuses only a script's first write.
  append_audit(max_entries, 11) -- the entries follow the named arguments
  if old_revision then remove_approval(name, old_team, old_due) end
  if data ~= '' then add_approval(name, revision, team, is_pending, due, data) end
  return 1
end

-- Returns the data of approvals in a range of an index, up to the one that makes it `max_bytes`.
function operations.page(index, start, stop, limit, max_bytes)
  local page = {}
  local size = 0
  for _, member in ipairs(redis.call('ZRANGEBYLEX', prefix .. index, start, stop, 'LIMIT', 0, limit)) do
    local data = operations.read_approval(member:sub(NAME_IN_MEMBER))
    if data then
      page[#page + 1] = data
      size = size + #data
    end
    if size >= tonumber(max_bytes) then break end
  end
  return page
end

function operations.count_pending()
  return redis.call('HGETALL', prefix .. 'counts')
end

function operations.append_audit(max_entries)
  append_audit(max_entries, 3)
  return 1
end

-- Returns a list for each category that follows: entries and their numbers in turn, the newest first.
function operations.read_audit(before, limit, ...)
  local found = {}
  for i, category in ipairs({ ... }) do
    local key = prefix .. 'audit:' .. category
    found[i] = redis.call('ZREVRANGEBYSCORE', key, '(' .. before, '-inf', 'WITHSCORES', 'LIMIT', 0, limit)
  end
  return found
end

-- Returns the version, and unless the caller knows that one, all the keys and grants.
function operations.read_issued(known_version)
  local version = redis.call('GET', prefix .. 'register_version') or 'none'
  if version == known_version then return { version, {} } end
  return { version, redis.call('HGETALL', prefix .. 'register') }
end

function operations.swap_issued(name, old, new, version, max_entries)
  local key = prefix .. 'register'
  if (redis.call('HGET', key, name) or '') ~= old then return 0 end
  append_audit(max_entries, 7)
  if new == '' then
    redis.call('HDEL', key, name)
  else
    redis.call('HSET', key, name, new)
  end
  redis.call('SET', prefix .. 'register_version', version)
  return 1
end

function operations.lead(process, milliseconds)
  local key = prefix .. 'leader'
  local leader = redis.call('GET', key)
  if leader and leader ~= process then return 0 end
  if milliseconds == '0' then
    redis.call('DEL', key)
  else
    redis.call('SET', key, process, 'PX', milliseconds)
  end
  return 1
end

return operations[ARGV[1]](unpack(ARGV, 2, math.min(#ARGV, 1 + MAX_NAMED_ARGUMENTS)))
