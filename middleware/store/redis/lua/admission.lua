-- The ledger's script, part 5 of 6: admits a call against all of its limits or none.
--
-- A plan is a call's counters: first those that it takes one from, and then one for each of its `sizes`.
-- `specs.py` describes the specs that arrive here.
--
-- Invariants:
-- * A call that is refused takes nothing. A shadow counter never refuses, and if it has no room it is not
--   taken from.
-- * Replicas with a call that waits for a counter take turns at it, in the order in which they came. A call
--   that is willing to wait leaves room for the turns ahead of its replica's.
-- * A counter is read once in a script, and written once, by `close_counters`.

-- The kinds of counter, numbered as in `specs.py`.
local SLOTS = 0
local CALL_BUCKET = 1
local TOKEN_BUCKET = 2
local ACCOUNT = 3
local SESSION_ACCOUNT = 4

-- The modes, numbered as `AdmissionMode`. The one between is of a call that is willing to wait.
local NOW_OR_NEVER = 0
local WAITING = 2

local TURN_LASTS = 600 -- milliseconds; a replica whose call still waits asks again well within this

local counters = {} -- those that this script has opened, by name

local function open_counter(spec)
  local kind = spec[1]
  local name = spec[2]
  local counter = counters[name]
  if counter then return counter end
  counter = {
    kind = kind,
    name = name,
    amount = spec[3],
    shadow = spec[4],
    depth = spec[5],
    taken = 0, -- in this script
  }
  counters[name] = counter

  if kind == CALL_BUCKET or kind == TOKEN_BUCKET then
    local period = spec[6]
    local by_session = spec[7]
    counter.bucket = open_bucket(name, counter.amount, period, by_session, kind == TOKEN_BUCKET)
    return counter
  end
  counter.held = get('held', name) or 0
  if kind == SLOTS then
    counter.spent = 0
  elseif kind == ACCOUNT then
    counter.spent = spent_of_account(name, unpack(spec, 6, 10)) -- scope, days, measure and patterns
  elseif kind == SESSION_ACCOUNT then
    counter.session = pack(spec[6])
    counter.measure = spec[7]
    counter.spent = get('session_spend', counter.session) or 0
  end
  return counter
end

local function open_plan(specs)
  local plan = {}
  for i, spec in ipairs(specs) do plan[i] = open_counter(spec) end
  return plan
end

-- Returns two numbers for each counter: a bucket's deficit and 0, or what is reserved and what is spent.
local function readings_of(plan)
  local readings = {}
  for i, counter in ipairs(plan) do
    if counter.bucket then
      readings[2 * i - 1] = counter.bucket.deficit
      readings[2 * i] = 0
    else
      readings[2 * i - 1] = counter.held + counter.taken
      readings[2 * i] = counter.spent
    end
  end
  return readings
end

-- `ahead` is the room that is kept for calls that have waited longer, on other replicas.
local function has_room(counter, size, ahead)
  local bucket = counter.bucket
  if not bucket then return counter.spent + counter.held + counter.taken + ahead + size <= counter.amount end
  -- A full bucket admits anything, or a call larger than the bucket would be refused for ever.
  return bucket.deficit + ahead == 0 or bucket.deficit <= (counter.amount - ahead - size) * bucket.scale
end

-- Returns the turns at a counter that haven't expired. Each is { replica, size, expiry }.
local function turns_at(counter)
  if not counter.turns then
    counter.turns = {}
    for _, turn in ipairs(get('turns', counter.name) or {}) do
      if turn[3] > now then table.insert(counter.turns, turn) end
    end
  end
  return counter.turns
end

-- Returns the sum of the sizes ahead of a replica's turn, and that turn's position. A replica that has no
-- turn comes after them all.
local function find_turn(counter, replica)
  local turns = turns_at(counter)
  local ahead = 0
  for position, turn in ipairs(turns) do
    if turn[1] == replica then return ahead, position end
    ahead = ahead + turn[2]
  end
  return ahead, #turns + 1
end

-- Gives a replica a turn at a counter, or renews the one it has. The batch's first refused call sets it.
local function wait_for_turn(counter, replica, size)
  if counter.awaited then return end
  local _, position = find_turn(counter, replica)
  counter.awaited = true
  counter.turns[position] = { replica, size, now + TURN_LASTS }
  put('turns', counter.name, counter.turns)
  touch('turns', counter.name)
end

-- Ends a replica's turn, unless an earlier call of this batch still waits for it.
local function end_turn(counter, replica)
  local _, position = find_turn(counter, replica)
  if counter.turns[position] and not counter.awaited then
    table.remove(counter.turns, position)
    put('turns', counter.name, #counter.turns > 0 and counter.turns)
  end
end

-- Gives a refused call's replica a turn at the narrowest counters that refused it, which are at `depth`.
-- A call that its own team's limit holds up has no claim yet on the org's.
local function wait_for_turns(replica, plan, sizes, is_full, depth)
  local unsized = #plan - #sizes
  for i = 1, #plan do
    local counter = plan[i]
    local size = sizes[i - unsized] or 1
    local can_ever_fit = counter.bucket or counter.spent + size <= counter.amount
    if is_full[i] and can_ever_fit and counter.depth == depth and not counter.shadow then
      wait_for_turn(counter, replica, size)
    end
  end
end

-- Returns the positions, from 0, of the counters that had no room. The call is admitted if those are all
-- shadows. `usage_field` is where the replica's lease has the call's `expected` usage.
local function admit(replica, plan, usage_field, sizes, expected, mode)
  local unsized = #plan - #sizes -- these come first, and the call takes one from each
  local full = {}
  local is_full = {}
  local refused_at_depth = nil -- that of the narrowest counter that refuses
  for i = 1, #plan do
    local counter = plan[i]
    local ahead = 0
    if mode ~= NOW_OR_NEVER then ahead = find_turn(counter, replica) end
    if not has_room(counter, sizes[i - unsized] or 1, ahead) then
      full[#full + 1] = i - 1
      is_full[i] = true
      if not counter.shadow then refused_at_depth = max(refused_at_depth or 0, counter.depth) end
    end
  end
  if refused_at_depth then
    if mode == WAITING then wait_for_turns(replica, plan, sizes, is_full, refused_at_depth) end
    return full
  end

  local expected_sessions = {} -- by row, since two budgets can share one
  for i = 1, #plan do
    local counter = plan[i]
    local size = sizes[i - unsized] or 1
    if is_full[i] then size = 0 end
    if counter.bucket then
      take(counter.bucket, size * counter.bucket.scale)
    else
      counter.taken = counter.taken + size
    end
    if counter.session then expected_sessions[counter.session] = measure_of(expected, counter.measure) end
    if mode == WAITING then end_turn(counter, replica) end
  end
  local lease = 'holds:' .. replica
  for session, amount in pairs(expected_sessions) do add(lease, 's' .. session, amount) end
  add_each(lease, usage_field, expected, 1)
  return full
end

-- Puts what this script took from slots and accounts in the replica's lease.
local function close_counters(replica)
  for name, counter in pairs(counters) do
    if not counter.bucket then reserve(replica, name, counter.taken) end
  end
end
