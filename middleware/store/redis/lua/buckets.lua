-- Token buckets, as in `counters.py`. What is stored is the deficit, so a full bucket has no entry and
-- an edit of the amount keeps what was taken. It is scaled by the period in milliseconds, which makes
-- each millisecond's refill a whole number: the amount.

local MAX_LAYERS = 16384

local buckets = {}

-- Takes up to `credit` off the newest layers that are no later than `date`. Returns how much it took.
local function cancel(bucket, credit, date)
  local key, left = bucket.layers, credit
  while left > 0 do
    local layer = redis.call('ZREVRANGEBYSCORE', key, date, '-inf', 'LIMIT', 0, 1)[1]
    if not layer then break end
    local at, serial, size = struct.unpack('>ddd', layer)
    redis.call('ZREM', key, layer)
    if size > left then redis.call('ZADD', key, at, struct.pack('>ddd', at, serial, size - left)) end
    left = left - min(size, left)
  end
  return credit - left
end

local function open_bucket(name, amount, period, by_session, layered)
  local bucket = buckets[name]
  if bucket then return bucket end
  bucket = {
    hash = by_session and 'session_buckets' or 'buckets',
    layers = layered and prefix .. 'layers:' .. name,
    rate = amount,
    scale = period,
    deficit = 0,
    serial = 0,
    taken = 0,
  }
  buckets[name] = bucket
  local stored = get(bucket.hash, name)
  if stored then
    local credit = max(now - stored[2], 0) * amount
    -- Or a lower rate would begin with hours of debt.
    if (stored[4] or 0) > amount then credit = max(credit, stored[1] - amount * period) end
    bucket.stored, bucket.deficit, bucket.serial = true, max(stored[1] - credit, 0), stored[3]
    if layered and bucket.deficit > 0 then
      cancel(bucket, credit, '+inf')
    elseif layered then
      redis.call('UNLINK', bucket.layers)
    end
  end
  return bucket
end

local function take(bucket, scaled)
  bucket.deficit = bucket.deficit + scaled
  bucket.taken = bucket.taken + scaled
end

-- Only the part that refill has not returned already.
local function refund(bucket, scaled, taken_at)
  if bucket.deficit == 0 then return end
  if bucket.layers then
    scaled = cancel(bucket, scaled, taken_at)
  else
    scaled = max(scaled - max(now - taken_at, 0) * bucket.rate, 0)
  end
  bucket.deficit = max(bucket.deficit - scaled, 0)
end

local function push_layer(bucket)
  local key = bucket.layers
  bucket.serial = bucket.serial + 1
  redis.call('ZADD', key, now, struct.pack('>ddd', now, bucket.serial, bucket.taken))
  if bucket.serial > MAX_LAYERS and redis.call('ZCARD', key) > MAX_LAYERS then
    local oldest = redis.call('ZPOPMIN', key, 2)
    local at, serial, size = struct.unpack('>ddd', oldest[1])
    local _, _, more = struct.unpack('>ddd', oldest[3])
    redis.call('ZADD', key, at, struct.pack('>ddd', at, serial, size + more))
  end
end

local function close_buckets()
  for name, bucket in pairs(buckets) do
    if bucket.deficit > 0 then
      if bucket.layers and bucket.taken > 0 then push_layer(bucket) end
      put(bucket.hash, name, { bucket.deficit, now, bucket.serial, bucket.rate })
      if AGING[bucket.hash] then touch(bucket.hash, name) end
    elseif bucket.stored then
      put(bucket.hash, name, false)
    end
  end
end
