-- Reads logs in pages, and counts what each team stores. It is the first part of the script in `sessions.lua`.
--
-- An ITEM is 's' and a session's NAME, or 'f', a fact's id, a space and its USER. The keys are:
--   sizes       a hash of the bytes that each ITEM counts for
--   team_sizes  a hash of the sum of those for each team
-- A session's own hash says how many pieces of its log are `counted`.
--
-- Invariants:
-- * A team's sum changes only with the size of one of its items, and by as much.
-- * Release 0.1.0 stores and deletes without counting. The `recount` operations make up for that.

local SESSION = 's'
local FACT = 'f'
local SESSION_OVERHEAD = 1024 -- these three are as in `store/sessions`
local FACT_OVERHEAD = 256
local PAGE_BYTES = 128 * 1024
local MAX_PIECES_A_PAGE = 512
local SHORT_PIECE = 16 * 1024
local SHORT_PIECES_AT_ONCE = 8
local SCANNED_AT_ONCE = 50
local RECOUNTED_BYTES_AT_ONCE = 1024 * 1024

local prefix = KEYS[1]
local operations = {}

-- Returns a page of the pieces from `start` and before `stop`.
local function read_page(name, start, stop)
  local pieces, size = {}, 0
  local at_once = 1 -- nothing tells a piece's length but reading it
  while start + #pieces < stop and #pieces < MAX_PIECES_A_PAGE do
    local first = start + #pieces
    local found = redis.call('LRANGE', prefix .. 'log:' .. name, first, math.min(first + at_once, stop) - 1)
    if #found == 0 then break end
    at_once = SHORT_PIECES_AT_ONCE
    for _, piece in ipairs(found) do
      pieces[#pieces + 1] = piece
      size = size + #piece
      if size > PAGE_BYTES then return pieces end
      if #piece > SHORT_PIECE then at_once = 1 end
    end
  end
  return pieces
end

local function size_of(item)
  return tonumber(redis.call('HGET', prefix .. 'sizes', item)) or 0
end

local function set_size(item, size)
  local change = size - size_of(item)
  if change == 0 then return end
  if size == 0 then
    redis.call('HDEL', prefix .. 'sizes', item)
  else
    redis.call('HSET', prefix .. 'sizes', item, size)
  end
  local team = item:match('^s([^\n]*)') or item:match('^f%S+ ([^\n]*)')
  if redis.call('HINCRBY', prefix .. 'team_sizes', team, change) <= 0 then
    redis.call('HDEL', prefix .. 'team_sizes', team)
  end
end

local function counted_of(name)
  return tonumber(redis.call('HGET', prefix .. 'session:' .. name, 'counted')) or 0
end

-- Counts the pieces of a log from `position`, unless earlier ones are uncounted. Returns their bytes.
local function count_pieces(name, position, pieces)
  if counted_of(name) ~= position then return 0 end
  local added = 0
  for _, piece in ipairs(pieces) do added = added + #piece end
  local before = position == 0 and SESSION_OVERHEAD or size_of(SESSION .. name)
  set_size(SESSION .. name, before + added)
  redis.call('HSET', prefix .. 'session:' .. name, 'counted', position + #pieces)
  return added
end

local function count_fact(user, id)
  local value = redis.call('HGET', prefix .. 'facts:' .. user, id)
  local size = 0
  if value then size = #value - value:find(' ', 1, true) + FACT_OVERHEAD end -- less the time before its text
  set_size(FACT .. id .. ' ' .. user, size)
end

-- Returns the next cursor, and the members of a sorted set or the fields of a hash.
local function scan(command, key, cursor)
  local following, pairs_found = unpack(redis.call(command, prefix .. key, cursor, 'COUNT', SCANNED_AT_ONCE))
  local names = {}
  for i = 1, #pairs_found, 2 do names[#names + 1] = pairs_found[i] end
  return following, names
end

function operations.team_size(team)
  return redis.call('HGET', prefix .. 'team_sizes', team) or 0
end

function operations.team_sizes(cursor)
  return redis.call('HSCAN', prefix .. 'team_sizes', cursor, 'COUNT', 10 * SCANNED_AT_ONCE)
end

-- Each of these three returns the next cursor. This one returns '' if it has more to do at the same one.
function operations.recount_sessions(cursor)
  local following, names = scan('ZSCAN', 'used', cursor)
  local read = 0
  for _, name in ipairs(names) do
    local length = redis.call('LLEN', prefix .. 'log:' .. name)
    while counted_of(name) < length do
      if read > RECOUNTED_BYTES_AT_ONCE then return '' end
      local counted = counted_of(name)
      read = read + count_pieces(name, counted, read_page(name, counted, length))
    end
  end
  return following
end

function operations.recount_facts(cursor)
  local following, facts = scan('ZSCAN', 'fact_ages', cursor)
  for _, fact in ipairs(facts) do
    local id, user = fact:match('^(%S+) (.*)$')
    count_fact(user, id)
  end
  return following
end

function operations.recount_gone(cursor)
  local following, items = scan('HSCAN', 'sizes', cursor)
  for _, item in ipairs(items) do
    local id, user = item:match('^f(%S+) (.*)$')
    if id then
      count_fact(user, id)
    elseif counted_of(item:sub(2)) == 0 then
      set_size(item, 0)
    end
  end
  return following
end
