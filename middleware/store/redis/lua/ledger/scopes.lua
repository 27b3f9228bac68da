-- A scope's counters, which are one value in the hash `scopes`, so that a batch reads and writes each once.
--
-- A scope is the org, a team, a key, a provider or a session. `specs.py` names them, and any other name will
-- do as well. The value is a model's name and then doubles, which are by far the quickest to decode: a header,
-- the counters, and the newest debts of its buckets. A counter is known by its position, `at`.
--
-- Invariants:
-- * A scope with nothing in it has no field.
-- * A counter doesn't move while a script runs, but for `remove_counter`.

-- An open scope is an array. It begins with two values that aren't stored:
local SCOPE_NAME = 1
local STORED_VALUE = 2 -- as it was read, or false
-- The header follows. First comes the scope's busiest row of usage, if it has any requests: see `usage.lua`.
local ROW_MODEL = 3
local ROW_DAY = 4
local ROW_REQUESTS = 5 -- and the six other totals
local COUNTERS_END = 12 -- the position of the last number of the last counter
local HELD_TOKENS = 13 -- of the calls in flight, for reports
local HELD_COST = 14
local USED_AT = 15
local TURNS_UNTIL = 16 -- when the last turn at any of its counters expires
local RECOUNTS = 17 -- the ledger's, when its accounts were counted
local HEADER_WIDTH = 17

-- A counter is its id, and then these.
local KIND = 1
local USED = 2 -- what is reserved, or a bucket's deficit
local COUNTER_WIDTH = 7
-- A bucket goes on:
local REFILLED_AT = 3
local RATE = 4
local OPEN_CALLS = 5 -- the reservations that may yet ask for a refund
local DEBTS_MOVED = 6 -- how many have been moved out of the scope
-- The other kinds go on with these, which are zero for slots:
local SPENT = 3
local FIRST_DAY = 4
local END_DAY = 5 -- the first day after the period
local MEASURE = 6

-- The kinds of counter, numbered as in `specs.py`. Buckets come first, and budgets of usage last.
local CALL_BUCKET = 1
local TOKEN_BUCKET = 2
local SLOTS = 3
local SESSION_ACCOUNT = 4
local ACCOUNT = 5
local MODELS_ACCOUNT = 6 -- which counts only some models: the hash `patterns` has which

local scopes = {} -- those that this script has opened, by name

local pack_struct = struct.pack
local unpack_struct = struct.unpack
local byte = string.byte
local layouts = setmetatable({}, { -- by the count of doubles, which follow a text and its length
  __index = function(known, count)
    known[count] = '<Bc0' .. string.rep('d', count)
    return known[count]
  end,
})

-- Opens a scope, given its stored value or false.
local function decode_scope(name, value)
  local scope
  if value then
    local count = (#value - 1 - byte(value)) / 8
    local at_once = count < ARGUMENTS_AT_ONCE and count or ARGUMENTS_AT_ONCE
    scope = { name, value, unpack_struct(layouts[at_once], value) }
    local position = scope[ROW_DAY + at_once] -- where it stopped reading
    scope[ROW_DAY + at_once] = nil
    for i = ROW_DAY + at_once, ROW_MODEL + count do scope[i], position = unpack_struct('<d', value, position) end
  else
    scope = { name, false, '', 0, 0, 0, 0, 0, 0, 0, 0, HEADER_WIDTH, 0, 0, 0, 0, 0 }
  end
  scopes[name] = scope
  return scope
end

local function encode_scope(scope)
  local count = #scope - ROW_MODEL
  local at_once = count < ARGUMENTS_AT_ONCE and count or ARGUMENTS_AT_ONCE
  local value = pack_struct(layouts[at_once], #scope[ROW_MODEL], unpack(scope, ROW_MODEL, ROW_MODEL + at_once))
  if at_once == count then return value end
  local pieces = { value }
  for i = ROW_DAY + at_once, #scope do pieces[#pieces + 1] = pack_struct('<d', scope[i]) end
  return table.concat(pieces)
end

-- Opens a script's first scopes, with one command.
local function open_scopes(names)
  local values = call_with_all('HMGET', 'scopes', names)
  for i = 1, #names do decode_scope(names[i], values[i]) end
end

local function open_scope(name)
  return scopes[name] or decode_scope(name, call('HGET', prefix .. 'scopes', name))
end

-- Returns a counter's position, or nil if the scope lacks it.
local function find_counter(scope, id)
  for at = HEADER_WIDTH + 1, scope[COUNTERS_END], COUNTER_WIDTH do
    if scope[at] == id then return at end
  end
end

local function add_counter(scope, id, kind)
  local at = scope[COUNTERS_END] + 1
  for offset = 0, COUNTER_WIDTH - 1 do table.insert(scope, at + offset, 0) end
  scope[at] = id
  scope[at + KIND] = kind
  scope[COUNTERS_END] = at + COUNTER_WIDTH - 1
  return at
end

-- The name of a counter outside its scope.
local function full_name(scope, at)
  return scope[SCOPE_NAME] .. '\n' .. scope[at]
end

-- Writes the scopes that have changed. One that was only read, and was never used, is left out.
local function save_scopes()
  local to_set = {}
  local count = 0
  local to_delete = {}
  for name, scope in pairs(scopes) do
    local stored = scope[STORED_VALUE]
    if #scope == HEADER_WIDTH and scope[ROW_REQUESTS] + scope[HELD_TOKENS] + scope[HELD_COST] == 0 then
      if stored then to_delete[#to_delete + 1] = name end
    elseif scope[USED_AT] > 0 then
      local value = encode_scope(scope)
      if value ~= stored then
        to_set[count + 1] = name
        to_set[count + 2] = value
        count = count + 2
      end
    end
  end
  call_with_all('HSET', 'scopes', to_set)
  call_with_all('HDEL', 'scopes', to_delete)
end
