-- A scope's counters, which are one value in the hash `scopes`, so that a batch reads and writes each once.
--
-- A scope is the org, a team, a key, a provider or a session. `specs.py` names them, and any other name will
-- do as well. The value is an array of doubles, which is by far the quickest to decode: a header, the
-- counters, and then the newest debts of its buckets. A counter is known by its position, `at`.
--
-- Invariants:
-- * A scope with nothing in it has no field.
-- * A counter doesn't move while a script runs, but for `remove_counter`.

-- The header.
local COUNTERS_END = 1 -- the position of the last number of the last counter
local HELD_TOKENS = 2 -- of the calls in flight, for reports
local HELD_COST = 3
local USED_AT = 4
local TURNS_UNTIL = 5 -- when the last turn at any of its counters expires
local RECOUNTS = 6 -- the ledger's, when its accounts were counted
local HEADER_WIDTH = 6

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
local name_of = {} -- by scope
local stored_scopes = {} -- by name: the value that was read, or false

local pack_struct = struct.pack
local unpack_struct = struct.unpack
local layouts = setmetatable({}, { -- by the count of numbers
  __index = function(known, count)
    known[count] = '<' .. string.rep('d', count)
    return known[count]
  end,
})

local function decode_numbers(value)
  local count = #value / 8
  local at_once = count < ARGUMENTS_AT_ONCE and count or ARGUMENTS_AT_ONCE
  local numbers = { unpack_struct(layouts[at_once], value) }
  numbers[at_once + 1] = nil -- where it stopped reading
  for i = at_once + 1, count do numbers[i] = unpack_struct('<d', value, 8 * i - 7) end
  return numbers
end

local function encode_numbers(numbers)
  local count = #numbers
  if count <= ARGUMENTS_AT_ONCE then return pack_struct(layouts[count], unpack(numbers)) end
  local each = {}
  for i = 1, count do each[i] = pack_struct('<d', numbers[i]) end
  return table.concat(each)
end

-- Reads many scopes in one command, ahead of their use.
local function read_scopes(names)
  local values = call_with_all('HMGET', 'scopes', names)
  for i = 1, #names do stored_scopes[names[i]] = values[i] end
end

local function open_scope(name)
  local scope = scopes[name]
  if scope then return scope end
  local value = stored_scopes[name]
  if value == nil then
    value = call('HGET', prefix .. 'scopes', name)
    stored_scopes[name] = value
  end
  scope = value and decode_numbers(value) or { HEADER_WIDTH, 0, 0, 0, 0, 0 }
  scopes[name] = scope
  name_of[scope] = name
  return scope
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
  return name_of[scope] .. '\n' .. scope[at]
end

-- Writes the scopes that have changed. One that was only read, and was never used, is left out.
local function save_scopes()
  local to_set = {}
  local count = 0
  local to_delete = {}
  for name, scope in pairs(scopes) do
    local stored = stored_scopes[name]
    if #scope == HEADER_WIDTH and scope[HELD_TOKENS] == 0 and scope[HELD_COST] == 0 then
      if stored then to_delete[#to_delete + 1] = name end
    elseif scope[USED_AT] > 0 then
      local value = encode_numbers(scope)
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
