-- What each replica holds, under one lease. `holds:REPLICA` has sums, not single calls, by a first letter:
--   h  its part of a concurrency limit's or a budget's holds
--   u  the usage to book for a day, team, key and model if the replica is never heard from again
--   s  likewise, for a session's budget
-- When a lease runs out, the hash is kept. A replica that was only cut off then has the estimates taken
-- back, and books what its calls really used.

local function hold(replica, name, amount)
  add('held', name, amount)
  add('holds:' .. replica, 'h' .. name, amount)
end

local function charge_estimates(holds, sign)
  for field, value in pairs(holds) do
    local kind, name = field:sub(1, 1), field:sub(2)
    if kind == 'u' then
      book(decode(name), { value[1], value[2], value[3], value[4], value[5], value[6], value[6] }, sign)
    elseif kind == 's' then
      book_session(name, sign * value)
    end
  end
end

local function release(holds)
  for field, value in pairs(holds) do
    if field:sub(1, 1) == 'h' then add('held', field:sub(2), -value) end
  end
end

local function expire(replica)
  local record, holds = get('replicas', replica), get_all('holds:' .. replica)
  redis.call('ZREM', prefix .. 'leases', replica)
  if record and not record.expired then
    release(holds)
    charge_estimates(holds, 1)
    record.expired, record.next = true, nil
    put('replicas', replica, record)
    touch('replicas', replica)
  end
end

-- For a replica that is about to state all of its holds anew.
local function clear_holds(replica, record)
  local holds = get_all('holds:' .. replica)
  if record.expired then
    charge_estimates(holds, -1)
    record.expired = nil
    redis.call('ZREM', prefix .. 'ages:replicas', replica)
  else
    release(holds)
  end
  for field in pairs(holds) do put('holds:' .. replica, field, false) end
end
