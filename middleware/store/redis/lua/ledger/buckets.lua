-- Token buckets, as in `limits/counters.py`.
--
-- Invariants:
-- * What is stored is the deficit, so an edit of the amount keeps what was taken.
-- * Numbers are scaled by the period in milliseconds. That makes each millisecond's refill a whole number:
--   the amount.
-- * A bucket of tokens also keeps its deficit as dated debts. Refill pays off the newest, and a refund
--   cancels only debts at least as old as its reservation.
-- * The newest debts end the scope's value, oldest first. The others are in the sorted set `debts:FULL NAME`.

local MAX_DEBTS_IN_SCOPE = 24
local MAX_MOVED_DEBTS = 16384
local MOVED_DEBT = '>ddd' -- its time, a serial number that orders those of one millisecond, and its size

local function debts_key(scope, at)
  return prefix .. 'debts:' .. full_name(scope, at)
end

local function remove_numbers(scope, first, count)
  for i = first, #scope do scope[i] = scope[i + count] end
end

-- Returns the position of a scope's debt, if it has just one and that is all of this bucket's. It is usual.
local function only_debt(scope, at)
  local first = scope[COUNTERS_END] + 1
  return scope[first] == at and not scope[first + DEBT_WIDTH] and scope[at + DEBTS_MOVED] == 0 and first
end

local function drop_debts(scope, at)
  for i = #scope - DEBT_WIDTH + 1, scope[COUNTERS_END] + 1, -DEBT_WIDTH do
    if scope[i] == at then remove_numbers(scope, i, DEBT_WIDTH) end
  end
  if scope[at + DEBTS_MOVED] > 0 then
    call('UNLINK', debts_key(scope, at))
    scope[at + DEBTS_MOVED] = 0
  end
end

-- Spends up to `credit` on the newest debts that are no later than `latest`. Returns how much it spent.
local function pay_off(scope, at, credit, latest)
  local left = credit
  for i = #scope - DEBT_WIDTH + 1, scope[COUNTERS_END] + 1, -DEBT_WIDTH do
    if scope[i] == at and scope[i + DEBT_TIME] <= latest then
      local size = scope[i + DEBT_SIZE]
      if size > left then
        scope[i + DEBT_SIZE] = size - left
        return credit
      end
      remove_numbers(scope, i, DEBT_WIDTH)
      left = left - size
    end
  end
  while left > 0 and scope[at + DEBTS_MOVED] > 0 do
    local key = debts_key(scope, at)
    local debt = call('ZREVRANGEBYSCORE', key, latest, '-inf', 'LIMIT', '0', '1')[1]
    if not debt then break end
    local time, serial, size = struct.unpack(MOVED_DEBT, debt)
    call('ZREM', key, debt)
    if size > left then call('ZADD', key, time, struct.pack(MOVED_DEBT, time, serial, size - left)) end
    left = left - min(size, left)
  end
  return credit - left
end

-- Moves the oldest debt out of a scope. Past the bound, the two oldest of its bucket become one.
local function move_oldest_debt(scope)
  local first = scope[COUNTERS_END] + 1
  local at, time, size = unpack(scope, first, first + DEBT_SIZE)
  remove_numbers(scope, first, DEBT_WIDTH)
  local key = debts_key(scope, at)
  local serial = scope[at + DEBTS_MOVED] + 1
  scope[at + DEBTS_MOVED] = serial
  call('ZADD', key, time, struct.pack(MOVED_DEBT, time, serial, size))
  if serial > MAX_MOVED_DEBTS and call('ZCARD', key) > MAX_MOVED_DEBTS then
    local oldest = call('ZPOPMIN', key, 2) -- member, score, member, score
    local first_time, first_serial, first_size = struct.unpack(MOVED_DEBT, oldest[1])
    local _, _, second_size = struct.unpack(MOVED_DEBT, oldest[3])
    call('ZADD', key, first_time, struct.pack(MOVED_DEBT, first_time, first_serial, first_size + second_size))
  end
end

-- All that a bucket gives in one millisecond is one debt.
local function add_debt(scope, at, size)
  local last = #scope
  for i = last - DEBT_WIDTH + 1, scope[COUNTERS_END] + 1, -DEBT_WIDTH do
    if scope[i + DEBT_TIME] ~= now then break end
    if scope[i] == at then
      scope[i + DEBT_SIZE] = scope[i + DEBT_SIZE] + size
      return
    end
  end
  scope[last + 1] = at
  scope[last + 1 + DEBT_TIME] = now
  scope[last + 1 + DEBT_SIZE] = size
  if last - scope[COUNTERS_END] >= MAX_DEBTS_IN_SCOPE * DEBT_WIDTH then move_oldest_debt(scope) end
end

-- Brings a bucket up to now. It comes before any `take` or `refund`.
local function refill(scope, at, kind, amount, period)
  local deficit = scope[at + USED]
  local credit = (now - scope[at + REFILLED_AT]) * amount
  if scope[at + RATE] > amount then
    credit = max(credit, deficit - amount * period) -- or a lower rate would begin with hours of debt
  end
  scope[at + REFILLED_AT] = now
  scope[at + RATE] = amount
  if deficit == 0 or credit <= 0 then return end
  scope[at + USED] = credit < deficit and deficit - credit or 0
  if kind == CALL_BUCKET then return end
  local only = only_debt(scope, at)
  if only then
    scope[only + DEBT_SIZE] = scope[at + USED] -- kept even at zero, since the next call will want its place
  elseif credit >= deficit then
    drop_debts(scope, at)
  else
    pay_off(scope, at, credit, math.huge)
  end
end

-- Takes from a bucket, whether or not it has room.
local function take(scope, at, kind, scaled)
  scope[at + USED] = scope[at + USED] + scaled
  if scaled > 0 and kind == TOKEN_BUCKET then add_debt(scope, at, scaled) end
end

-- Takes a call's reservation. If no other is open, no refund can tell the debts apart, so they become one.
local function take_tokens(scope, at, scaled)
  local deficit = scope[at + USED]
  if deficit == 0 or scope[at + OPEN_CALLS] == 0 then
    local only = only_debt(scope, at)
    if only then
      scope[at + USED] = deficit + scaled
      scope[only + DEBT_TIME] = now
      scope[only + DEBT_SIZE] = deficit + scaled
      return
    end
    drop_debts(scope, at)
    scope[at + USED] = 0
    scaled = scaled + deficit
  end
  take(scope, at, TOKEN_BUCKET, scaled)
end

-- Gives back what was taken at `taken_at`, but only the part that refill has not returned already.
local function refund(scope, at, kind, scaled, taken_at)
  local deficit = scope[at + USED]
  if deficit == 0 then return end
  if kind == TOKEN_BUCKET then
    scaled = pay_off(scope, at, scaled, taken_at)
  else
    scaled = max(scaled - max(now - taken_at, 0) * scope[at + RATE], 0)
  end
  scope[at + USED] = max(deficit - scaled, 0)
end
