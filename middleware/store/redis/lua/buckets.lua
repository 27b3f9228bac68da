-- The ledger's script, part 2 of 6: token buckets, as in `limits/counters.py`.
--
-- Invariants:
-- * What is stored is the deficit, so a full bucket has no entry, and an edit of the amount keeps what was
--   taken. An entry, in the hash `buckets` or `session_buckets`, is { deficit, time, serial, amount }.
-- * Numbers are scaled by the period in milliseconds. That makes each millisecond's refill a whole number:
--   the amount.
-- * A bucket of tokens also keeps its deficit as dated debts, in the sorted set `layers:NAME`. Refill pays
--   off the newest, and a refund cancels only debts at least as old as its reservation.
-- * A bucket is read once in a script, and written once, by `close_buckets`.

local MAX_DEBTS = 16384
local DEBT = '>ddd' -- its time, a serial number that orders those of one millisecond, and its size

local buckets = {} -- those that this script has opened, by name

-- Spends up to `credit` on the newest debts that are no later than `latest`. Returns how much it spent.
local function pay_off(bucket, credit, latest)
  local key = bucket.debts_key
  local left = credit
  while left > 0 do
    local debt = redis.call('ZREVRANGEBYSCORE', key, latest, '-inf', 'LIMIT', 0, 1)[1]
    if not debt then break end
    local time, serial, size = struct.unpack(DEBT, debt)
    redis.call('ZREM', key, debt)
    if size > left then redis.call('ZADD', key, time, struct.pack(DEBT, time, serial, size - left)) end
    left = left - min(size, left)
  end
  return credit - left
end

-- Returns a bucket, refilled up to now. The arguments are the fields of a `BucketRef` in `specs.py`.
local function open_bucket(name, amount, period, by_session, keeps_debts)
  local bucket = buckets[name]
  if bucket then return bucket end
  bucket = {
    hash = by_session and 'session_buckets' or 'buckets',
    debts_key = keeps_debts and prefix .. 'layers:' .. name,
    rate = amount,
    scale = period,
    deficit = 0,
    serial = 0,
    taken = 0, -- in this script
  }
  buckets[name] = bucket

  local stored = get(bucket.hash, name)
  if not stored then return bucket end
  local deficit, refilled_at, serial, old_amount = unpack(stored)
  local credit = max(now - refilled_at, 0) * amount
  if (old_amount or 0) > amount then
    credit = max(credit, deficit - amount * period) -- or a lower rate would begin with hours of debt
  end
  bucket.was_stored = true
  bucket.deficit = max(deficit - credit, 0)
  bucket.serial = serial
  if keeps_debts and bucket.deficit > 0 then
    pay_off(bucket, credit, '+inf')
  elseif keeps_debts then
    redis.call('UNLINK', bucket.debts_key)
  end
  return bucket
end

-- Takes from a bucket, whether or not it has room.
local function take(bucket, scaled)
  bucket.deficit = bucket.deficit + scaled
  bucket.taken = bucket.taken + scaled
end

-- Gives back what was taken at `taken_at`, but only the part that refill has not returned already.
local function refund(bucket, scaled, taken_at)
  if bucket.deficit == 0 then return end
  if bucket.debts_key then
    scaled = pay_off(bucket, scaled, taken_at)
  else
    scaled = max(scaled - max(now - taken_at, 0) * bucket.rate, 0)
  end
  bucket.deficit = max(bucket.deficit - scaled, 0)
end

-- Records all that this script took as one debt. Past the bound, the two oldest debts become one.
local function add_debt(bucket)
  local key = bucket.debts_key
  bucket.serial = bucket.serial + 1
  redis.call('ZADD', key, now, struct.pack(DEBT, now, bucket.serial, bucket.taken))
  if bucket.serial > MAX_DEBTS and redis.call('ZCARD', key) > MAX_DEBTS then
    local oldest = redis.call('ZPOPMIN', key, 2) -- member, score, member, score
    local time, serial, size = struct.unpack(DEBT, oldest[1])
    local _, _, second_size = struct.unpack(DEBT, oldest[3])
    redis.call('ZADD', key, time, struct.pack(DEBT, time, serial, size + second_size))
  end
end

local function close_buckets()
  for name, bucket in pairs(buckets) do
    if bucket.deficit > 0 then
      if bucket.debts_key and bucket.taken > 0 then add_debt(bucket) end
      put(bucket.hash, name, { bucket.deficit, now, bucket.serial, bucket.rate })
      if AGING[bucket.hash] then touch(bucket.hash, name) end
    elseif bucket.was_stored then
      put(bucket.hash, name, false)
    end
  end
end
