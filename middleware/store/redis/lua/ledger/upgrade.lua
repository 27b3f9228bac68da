-- Takes over a ledger of format 1, while the replicas that wrote it may still be running.
--
-- Usage, sessions' spend, owners and imports are the same in both formats, and stay where they are. So an
-- old replica can still record what its last calls used. But it can admit no more of what we count:
-- * Its hash `held` is put aside, and a string takes the name. That fails any batch of its own with a slot or
--   a budget in it. It rejoins until its calls have ended, and then gets its spend through.
-- * A bucket is its own until we first use that. We then take over the deficit, and leave it an empty one.
--
-- `ledger.upgrade` is when an old replica was last seen. The format stays 1 for as long as one may come back.
-- The hash `upgrade:replicas` has what each has reserved, or true until that has been read.
--
-- Invariants:
-- * Each script leaves the ledger whole, so any replica can take the next step, and any can die.
-- * What an old replica reserved binds us until its spend is in the rows, and then budgets are recounted.

local OLD_REPLICAS_AWAITED = DAY / 24
local UPGRADE_LASTS = 2 * DAY -- by when any bucket that we haven't used is full
local UPGRADED_AT_ONCE = 500
local STILL_HELD = 'x' -- a field among an old replica's sums, which goes when it clears them or leaves
local TAKEN_OVER = -2 ^ 50 -- as the serial number of an old bucket

-- The scopes of a team and of its key, named as by `scope_of` in `specs.py`.
local function payer_scopes(team, key)
  return 'team\n' .. team, 'key\n' .. team .. '\n' .. key
end

local function old_sums(replica)
  local flat = call('HGETALL', prefix .. 'holds:' .. replica)
  local sums = {}
  for i = 1, #flat, 2 do sums[flat[i]] = decode(flat[i + 1]) end
  return sums, #flat / 2
end

-- Takes an old replica's reservations out of its sums, where it could no longer release them.
local function take_reservations(replica, is_expired)
  local key = prefix .. 'holds:' .. replica
  local reserved = {}
  local sums, count = old_sums(replica)
  for field, amount in pairs(sums) do
    if field:sub(1, 1) == 'h' then
      if not is_expired then reserved[field:sub(2)] = amount end
      call('HDEL', key, field)
    end
  end
  if next(reserved) then call('HSET', key, STILL_HELD, pack(0)) end
  put('upgrade:replicas', replica, reserved)
  return reserved, count
end

local function release_reservations(reserved)
  for name, amount in pairs(reserved) do
    local counter = get('upgrade:counters', name)
    local scope = counter and open_scope(counter[1])
    local at = counter and scope[SHAPE].position_of[counter[2]]
    if at then scope[at + USED] = max(scope[at + USED] - amount, 0) end
    if not counter then add('upgrade:held', name, -amount) end
  end
end

-- Charges a silent replica's calls by estimate, in the way that it will undo if it comes back.
local function expire_old_replica(replica, state)
  for field, value in pairs((old_sums(replica))) do
    local kind = field:sub(1, 1)
    if kind == 'u' then
      local day, team, key, model = unpack(decode(field:sub(2)))
      local team_scope, key_scope = payer_scopes(team, key)
      value[7] = value[6] -- all of the cost is estimated
      record_usage(day, team_scope, key_scope, model, value)
    elseif kind == 's' then
      record_session_spend(decode(field:sub(2)), value)
    end
  end
  state.expired = true
  state.next = nil
  put('replicas', replica, state)
end

-- Follows one old replica. Returns about how many fields that took.
local function follow_old_replica(replica, may_expire)
  local state = get('replicas', replica)
  local reserved = get('upgrade:replicas', replica)
  local work = 0
  if reserved == true then reserved, work = take_reservations(replica, not state or state.expired) end

  local lease_end = tonumber(call('ZSCORE', prefix .. 'leases', replica) or 0)
  if may_expire and state and not state.expired and lease_end <= now then
    expire_old_replica(replica, state)
    work = UPGRADED_AT_ONCE
  end
  local is_gone = not state or state.expired
  if is_gone or (next(reserved) and call('HEXISTS', prefix .. 'holds:' .. replica, STILL_HELD) == 0) then
    release_reservations(reserved)
    ledger.recounts = ledger.recounts + 1
    put('upgrade:replicas', replica, not is_gone and {})
  end
  if is_gone then call('ZREM', prefix .. 'leases', replica) end
  return work
end

-- Returns whether there is more to do at once.
local function follow_old_replicas(may_expire)
  for _, replica in ipairs(call('ZRANGE', prefix .. 'leases', 0, -1)) do
    call('HSETNX', prefix .. 'upgrade:replicas', replica, pack(true))
  end
  local replicas = call('HKEYS', prefix .. 'upgrade:replicas')
  if #replicas > 0 then
    ledger.upgrade = now
  elseif call('EXISTS', prefix .. 'replicas') == 0 or now > ledger.upgrade + OLD_REPLICAS_AWAITED then
    ledger.format = FORMAT
  end
  local work = 0
  for _, replica in ipairs(replicas) do
    work = work + follow_old_replica(replica, may_expire)
    if work >= UPGRADED_AT_ONCE then return true end
  end
  return false
end

local function begin_upgrade()
  ledger.upgrade = now
  ledger.recounts = 0
  put('ledger', 'ledger', ledger)
  if call('EXISTS', prefix .. 'held') == 1 then call('RENAME', prefix .. 'held', prefix .. 'upgrade:held') end
  call('SET', prefix .. 'held', 'closed for an upgrade')
  follow_old_replicas(false)
end

-- Format 1 aged all teams' fields together. Sorts some by team, and returns whether there were any.
local function sort_ages_by_team()
  for _, hash in ipairs({ 'session_spend', 'owners', 'imports' }) do
    local flat = call('ZPOPMIN', prefix .. 'ages:' .. hash, UPGRADED_AT_ONCE / 2)
    for i = 1, #flat, 2 do
      local field = flat[i]
      local time = tonumber(flat[i + 1])
      if hash == 'owners' then
        for _, owner in ipairs(get(hash, field) or {}) do touch(hash, owner[1], field, owner[3] * DAY) end
      else
        touch(hash, hash == 'imports' and NO_TEAM or team_of(decode(field)[2]), field, time)
      end
    end
    if #flat > 0 then return true end
  end
  return false
end

-- Removes some of what is left of format 1, and returns whether there is more.
local function remove_old_keys()
  local companions = { buckets = 'layers:', session_buckets = 'layers:', replicas = 'holds:' }
  for hash, companion in pairs(companions) do
    if call('EXISTS', prefix .. hash) == 1 then
      local cursor = get('upgrade:cursors', hash) or '0'
      local next_cursor, flat = unpack(call('HSCAN', prefix .. hash, cursor, 'COUNT', UPGRADED_AT_ONCE))
      put('upgrade:cursors', hash, next_cursor)
      for i = 1, #flat, 2 do
        call('UNLINK', prefix .. companion .. flat[i])
        call('HDEL', prefix .. hash, flat[i])
      end
      return true
    end
  end
  local names = 'held accounts turns leases ages:turns ages:replicas ages:session_buckets '
    .. 'upgrade:held upgrade:counters upgrade:cursors'
  for name in names:gmatch('%S+') do call('UNLINK', prefix .. name) end
  ledger.upgrade = nil
  return false
end

-- Takes one short step. Returns whether there is more to do at once.
local function continue_upgrade()
  put('ledger', 'ledger', ledger)
  if ledger.format < FORMAT and follow_old_replicas(true) then return true end
  if sort_ages_by_team() then return true end
  return ledger.format == FORMAT and now > ledger.upgrade + UPGRADE_LASTS and remove_old_keys()
end

local function inherit_bucket(scope, at, kind, period, name)
  local hash = scope[SCOPE_NAME]:match(SESSION_SCOPE) and 'session_buckets' or 'buckets'
  local amount = scope[at + RATE]
  local deficit, refilled_at, serial, old_amount = unpack(get(hash, name) or { 0, now, 0 })
  if serial < 0 then return end
  deficit = max(deficit - max(now - refilled_at, 0) * amount, 0)
  if (old_amount or 0) > amount then deficit = min(deficit, amount * period) end
  take(use_scope(scope[SCOPE_NAME]), at, kind, deficit)
  call('UNLINK', prefix .. 'layers:' .. name)
  put(hash, name, ledger.format < FORMAT and { amount * 1000 * DAY, now, TAKEN_OVER, 0 })
end

-- A replica that knows of the upgrade adds one argument: its counters' names, by their scopes and ids.
if ledger and ledger.upgrade and ARGV[4] then
  local old_names = decode(ARGV[4])

  function inherit(scope, at, kind, period)
    local id = scope[SHAPE].counter_at[at][ID]
    local name = old_names[scope[SCOPE_NAME]][id]
    if kind <= TOKEN_BUCKET then return inherit_bucket(scope, at, kind, period, name) end
    local held = get('upgrade:held', name)
    if held then
      use_scope(scope[SCOPE_NAME])
      scope[at + USED] = scope[at + USED] + held
      put('upgrade:held', name, false)
      put('upgrade:counters', name, { scope[SCOPE_NAME], id })
    end
  end
end
