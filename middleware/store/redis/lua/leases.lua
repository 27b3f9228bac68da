-- The ledger's script, part 4 of 6: what each replica has reserved, under one lease.
--
-- The hash `holds:REPLICA` has sums, not single calls. The first letter of a field says of what:
--   h  the replica's reservations of a concurrency limit or a budget
--   u  the usage to record under a usage key if the replica is never heard from again: an `Expected`,
--      as in `changes.py`
--   s  the spend to record for a session in that case
-- The sorted set `leases` has when each replica's lease runs out.
--
-- Invariants:
-- * The hash `held` has each counter's reservations, summed over the replicas whose leases haven't expired.
-- * When a lease runs out, the replica's hash is kept. A replica that was only cut off then has the
--   estimates taken back, and records what its calls really used.

local function reserve(replica, name, amount)
  add('held', name, amount)
  add('holds:' .. replica, 'h' .. name, amount)
end

-- Records what a replica's calls were expected to use, or with a `sign` of -1 takes that back.
local function charge_estimates(sums, sign)
  for field, value in pairs(sums) do
    local kind = field:sub(1, 1)
    local name = field:sub(2)
    if kind == 'u' then
      local cost = value[6] -- all of which is estimated
      record_usage(decode(name), { value[1], value[2], value[3], value[4], value[5], cost, cost }, sign)
    elseif kind == 's' then
      record_session_spend(name, sign * value)
    end
  end
end

-- Frees a replica's reservations for the others.
local function release(sums)
  for field, value in pairs(sums) do
    if field:sub(1, 1) == 'h' then add('held', field:sub(2), -value) end
  end
end

-- Ends a replica's lease. None of its batches can apply until it joins again.
local function expire(replica)
  local record = get('replicas', replica)
  local sums = get_all('holds:' .. replica)
  redis.call('ZREM', prefix .. 'leases', replica)
  if record and not record.expired then
    release(sums)
    charge_estimates(sums, 1)
    record.expired = true
    record.next = nil
    put('replicas', replica, record)
    touch('replicas', replica)
  end
end

-- Undoes all that a replica's lease stands for, because it is about to state its reservations anew.
local function clear_lease(replica, record)
  local sums = get_all('holds:' .. replica)
  if record.expired then
    charge_estimates(sums, -1)
    record.expired = nil
    redis.call('ZREM', prefix .. 'ages:replicas', replica)
  else
    release(sums)
  end
  for field in pairs(sums) do put('holds:' .. replica, field, false) end
end
