-- How the calls that wait on different replicas share a counter.
--
-- A replica whose waiting call is refused gets a turn at the counter, and others leave room for the turns
-- ahead of theirs. At a team's or a key's counter, turns go in the order in which they came. At the org's
-- they go by the teams' tags, as in `layers/waiting`, and the tags are kept here for all replicas.
--
-- The hash `queue` has the turns at each scope, each team's tag, and the clock: { virtual time, the average
-- tokens of a call }.
--   place: what a waiting call says of itself: see `Place` in `store/base.py`
--   turn:  { replica, id, team, size, calls, tag, step, expiry }, for so many calls of that size at the
--          counter `id`. The first starts at `tag`, and each moves it on by `step`.

local ORG_DEPTH = 0
local TURN_LASTS = 600 -- milliseconds; a replica whose call still waits asks again well within this
local CALLS_IN_AVERAGE = 1000
local MAX_CALLS_OWED = 256 -- to a team that is slow to take its turns

local renewed = {} -- the turns that a refused call has set in this batch. Later calls leave them alone.

local function put_in_queue(field, value)
  put('queue', field, value)
  touch('queue', NO_TEAM, field, now)
end

local function turns_at(scope)
  local turns = {}
  if scope[TURNS_UNTIL] > now then
    for _, turn in ipairs(get('queue', 'turns\n' .. scope[SCOPE_NAME]) or {}) do
      if turn.expiry > now then turns[#turns + 1] = turn end
    end
  end
  return turns
end

-- Works out where a waiting call stands. `earliest` falls to the lowest tag that it finds waiting.
local function open_place(team, share, tokens, calls)
  local clock = get('queue', 'clock') or { 0, 0 }
  local size = 1
  if tokens > 0 then
    local average = clock[2]
    clock[2] = average > 0 and average + (tokens - average) / CALLS_IN_AVERAGE or tokens
    size = tokens / clock[2]
  end
  local tag = max(get('queue', 'tag\n' .. team) or 0, clock[1])
  return { team = team, calls = calls, tag = tag, step = size / share, earliest = tag, clock = clock }
end

-- Returns the room that is kept at a counter for other replicas. A call with no `place` comes after all.
local function room_kept(replica, place, scope, depth, at)
  local id = scope[SHAPE].counter_at[at][ID]
  local kept = 0
  local came_earlier = true
  for _, turn in ipairs(turns_at(scope)) do
    if turn.id == id and turn.replica == replica then
      came_earlier = false
    elseif turn.id == id then
      local calls = came_earlier and 1 or 0
      if depth == ORG_DEPTH and not place then
        calls = turn.calls
      elseif depth == ORG_DEPTH then
        local tag = max(turn.tag, place.clock[1])
        if tag ~= place.tag then calls = min(max(math.ceil((place.tag - tag) / turn.step), 0), turn.calls) end
        place.earliest = min(place.earliest, tag)
      end
      kept = kept + calls * turn.size
    end
  end
  return kept
end

-- Returns a scope's turns, and the position of a replica's own at a counter. That may be after them all.
local function find_turn(scope, replica, id)
  local turns = turns_at(scope)
  for position, turn in ipairs(turns) do
    if turn.id == id and turn.replica == replica then return turns, position end
  end
  return turns, #turns + 1
end

local function new_turn(scope, replica, id, place, size)
  scope[TURNS_UNTIL] = now + TURN_LASTS
  return {
    replica = replica,
    id = id,
    team = place.team,
    size = size,
    calls = place.calls,
    tag = place.tag,
    step = place.step,
    expiry = now + TURN_LASTS,
  }
end

-- Gives the replica of a refused call a turn at a counter, or renews the one that it has.
local function wait_for_turn(scope, replica, id, place, size)
  local turns, position = find_turn(scope, replica, id)
  if renewed[turns[position]] then return end
  turns[position] = new_turn(scope, replica, id, place, size)
  renewed[turns[position]] = true
  put_in_queue('turns\n' .. scope[SCOPE_NAME], turns)
end

-- Ends a replica's turn at a counter. If `size` is given and more calls wait, they get a turn at the back.
-- Otherwise it ends only a turn of the call's own team.
local function end_turn(scope, replica, id, place, size)
  local turns, position = find_turn(scope, replica, id)
  local turn = turns[position]
  if not turn or renewed[turn] or not (size or turn.team == place.team) then return end
  table.remove(turns, position)
  if size and place.calls > 0 then turns[#turns + 1] = new_turn(scope, replica, id, place, size) end
  put_in_queue('turns\n' .. scope[SCOPE_NAME], #turns > 0 and turns)
end

-- Moves on the tag of a team whose call was admitted. The virtual time stays with the teams that still wait.
local function advance_tag(place)
  local clock = place.clock
  clock[1] = max(clock[1], place.earliest, place.tag - MAX_CALLS_OWED * place.step)
  place.tag = place.tag + place.step
  place.calls = place.calls - 1
  put_in_queue('tag\n' .. place.team, place.tag)
end
