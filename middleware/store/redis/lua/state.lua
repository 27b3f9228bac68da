-- The ledger's script is the files of this folder, joined in the order that `link.py` lists.
--
-- All keys begin with KEYS[1], which holds the hash tag. None has a TTL, so that no volatile-* policy
-- can evict one: `sweep` removes what is old. Values are MessagePack, which keeps all of a number's
-- digits. Redis doesn't roll a failed script back, so hashes are changed in memory and saved last.

local FORMAT = 1
local DAY = 86400000

local prefix = KEYS[1]
local pack, decode = cmsgpack.pack, cmsgpack.unpack
local max, min, floor = math.max, math.min, math.floor

local now = tonumber(ARGV[2]) -- milliseconds; only a test's clock gives them
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000 + floor(time[2] / 1000)
end

local known, changed = {}, {}

local function part(parts, hash)
  local fields = parts[hash]
  if not fields then
    fields = {}
    parts[hash] = fields
  end
  return fields
end

-- `false` stands for a field that is absent, here and in `put`.
local function get(hash, field)
  local fields = part(known, hash)
  local value = fields[field]
  if value == nil then
    value = redis.call('HGET', prefix .. hash, field)
    value = value and decode(value)
    fields[field] = value
  end
  return value
end

local function put(hash, field, value)
  part(known, hash)[field] = value
  part(changed, hash)[field] = true
end

local function add(hash, field, amount)
  if amount ~= 0 then
    local sum = (get(hash, field) or 0) + amount
    put(hash, field, sum > 0 and sum)
  end
end

-- The first of the amounts counts calls; a row that has none is removed.
local function add_each(hash, field, amounts, sign)
  local sums = get(hash, field) or {}
  for i = 1, #amounts do
    sums[i] = (sums[i] or 0) + sign * amounts[i]
  end
  put(hash, field, sums[1] > 0 and sums)
end

local function save()
  for hash, fields in pairs(changed) do
    local key, values, set, unset = prefix .. hash, known[hash], {}, {}
    for field in pairs(fields) do
      if values[field] then
        set[#set + 1] = field
        set[#set + 1] = pack(values[field])
      else
        unset[#unset + 1] = field
      end
    end
    for i = 1, #set, 1000 do redis.call('HSET', key, unpack(set, i, min(i + 999, #set))) end
    for i = 1, #unset, 1000 do redis.call('HDEL', key, unpack(unset, i, min(i + 999, #unset))) end
  end
  changed = {}
end

local function get_all(hash)
  save()
  local flat, fields = redis.call('HGETALL', prefix .. hash), {}
  for i = 1, #flat, 2 do
    fields[flat[i]] = decode(flat[i + 1])
  end
  return fields
end

-- Hashes that callers can grow. Each forgets its fields past an age, and its oldest past a count.
local AGING = {
  session_buckets = { most = 200000, age = 32 * DAY, companion = 'layers:' },
  session_spend = { most = 200000, age = 32 * DAY },
  turns = { most = 200000, age = 60000 },
  owners = { most = 2000000, age = 32 * DAY },
  imports = { most = 5000000, age = 430 * DAY },
  replicas = { most = 100000, age = 32 * DAY, companion = 'holds:' }, -- only those whose lease ran out
}

local function forget(hash, field)
  redis.call('ZREM', prefix .. 'ages:' .. hash, field)
  put(hash, field, false)
  if AGING[hash].companion then redis.call('DEL', prefix .. AGING[hash].companion .. field) end
end

local function touch(hash, field, time)
  local ages = prefix .. 'ages:' .. hash
  if redis.call('ZADD', ages, time or now, field) == 1 and redis.call('ZCARD', ages) > AGING[hash].most then
    forget(hash, redis.call('ZRANGE', ages, 0, 0)[1])
  end
end

local function due(key, score, count)
  return ipairs(redis.call('ZRANGEBYSCORE', prefix .. key, '-inf', score, 'LIMIT', 0, count))
end

local function forget_the_old()
  for hash, rule in pairs(AGING) do
    for _, field in due('ages:' .. hash, now - rule.age, 500) do forget(hash, field) end
  end
end
