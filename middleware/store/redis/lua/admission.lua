-- Admits a call against all of its limits or none. `specs.py` describes what arrives here.

local SLOTS, CALLS, TOKENS, ACCOUNT = 0, 1, 2, 3
local NOW_OR_NEVER, WAITING = 0, 2
local TURN_LASTS = 600 -- milliseconds; a replica whose call still waits asks again well within this

local counters = {}

local function open_counter(spec)
  local kind, name = spec[1], spec[2]
  local counter = counters[name]
  if counter then return counter end
  counter = { kind = kind, name = name, amount = spec[3], shadow = spec[4], depth = spec[5], taken = 0 }
  counters[name] = counter
  if kind == CALLS or kind == TOKENS then
    counter.bucket = open_bucket(name, counter.amount, spec[6], spec[7], kind == TOKENS)
    return counter
  end
  counter.used = get('held', name) or 0
  counter.spent = 0
  if kind == ACCOUNT then
    counter.spent = open_account(name, spec[6], spec[7], spec[8], spec[9], spec[10])[1]
  elseif kind ~= SLOTS then
    counter.session, counter.measure = pack(spec[6]), spec[7]
    counter.spent = get('session_spend', counter.session) or 0
  end
  return counter
end

local function open_plan(specs)
  local plan = {}
  for i, spec in ipairs(specs) do plan[i] = open_counter(spec) end
  return plan
end

-- Two numbers for each: a bucket's deficit and 0, or what is held and what is spent.
local function standings(plan)
  local numbers = {}
  for i, counter in ipairs(plan) do
    numbers[2 * i - 1] = counter.bucket and counter.bucket.deficit or counter.used + counter.taken
    numbers[2 * i] = counter.spent or 0
  end
  return numbers
end

-- `ahead` is set aside for calls that have waited longer, on other replicas.
local function has_room(counter, size, ahead)
  local bucket = counter.bucket
  if not bucket then return counter.spent + counter.used + counter.taken + ahead + size <= counter.amount end
  -- A full bucket admits anything, or a call larger than the bucket would be refused for ever.
  return bucket.deficit + ahead == 0 or bucket.deficit <= (counter.amount - ahead - size) * bucket.scale
end

-- Replicas with a call that waits for a counter take turns at it: a list of replica, size and expiry.
local function turns_at(counter)
  if not counter.turns then
    counter.turns = {}
    for _, turn in ipairs(get('turns', counter.name) or {}) do
      if turn[3] > now then table.insert(counter.turns, turn) end
    end
  end
  return counter.turns
end

local function place_in_turn(counter, replica)
  local turns, ahead = turns_at(counter), 0
  for place, turn in ipairs(turns) do
    if turn[1] == replica then return ahead, place end
    ahead = ahead + turn[2]
  end
  return ahead, #turns + 1
end

local function wait_turn(counter, replica, size)
  if counter.awaited then return end
  local _, place = place_in_turn(counter, replica)
  counter.awaited, counter.turns[place] = true, { replica, size, now + TURN_LASTS }
  put('turns', counter.name, counter.turns)
  touch('turns', counter.name)
end

local function end_turn(counter, replica)
  local _, place = place_in_turn(counter, replica)
  if counter.turns[place] and not counter.awaited then
    table.remove(counter.turns, place)
    put('turns', counter.name, #counter.turns > 0 and counter.turns)
  end
end

-- Returns the places of the counters that had no room. The call is admitted if those are all shadows.
local function admit(replica, plan, entry, sizes, expected, manner)
  local single, full, is_full, depth = #plan - #sizes, {}, {}, nil
  for i = 1, #plan do
    local counter = plan[i]
    local ahead = manner == NOW_OR_NEVER and 0 or place_in_turn(counter, replica)
    if not has_room(counter, sizes[i - single] or 1, ahead) then
      full[#full + 1], is_full[i] = i - 1, true
      if not counter.shadow then depth = max(depth or 0, counter.depth) end
    end
  end
  if depth then
    if manner ~= WAITING then return full end
    -- A call that its own team's limit holds up has no claim yet on the org's.
    for i = 1, #plan do
      local counter, size = plan[i], sizes[i - single] or 1
      local can_fit = counter.bucket or counter.spent + size <= counter.amount
      if is_full[i] and can_fit and counter.depth == depth and not counter.shadow then
        wait_turn(counter, replica, size)
      end
    end
    return full
  end
  local holds, owed = 'holds:' .. replica, {}
  for i = 1, #plan do
    local counter, size = plan[i], is_full[i] and 0 or sizes[i - single] or 1
    if counter.bucket then
      take(counter.bucket, size * counter.bucket.scale)
    else
      counter.taken = counter.taken + size
    end
    if counter.session then owed[counter.session] = measure_of(expected, counter.measure) end
    if manner == WAITING then end_turn(counter, replica) end
  end
  for session, amount in pairs(owed) do add(holds, 's' .. session, amount) end
  add_each(holds, entry, expected, 1)
  return full
end

local function close_counters(replica)
  for name, counter in pairs(counters) do
    if not counter.bucket then hold(replica, name, counter.taken) end
  end
end
