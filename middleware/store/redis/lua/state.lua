-- The ledger's script, part 1 of 6: the time, and access to hashes.
--
-- The script is these files, joined in the order that `scripts.py` lists: state, buckets, usage, leases,
-- admission, operations. Each uses the locals of those before it.
--
-- Invariants:
-- * All keys begin with KEYS[1], which holds the hash tag, so the whole ledger is in one cluster slot.
-- * No key has a TTL, so that no volatile-* policy can evict one. A sweep removes what is old.
-- * Values are MessagePack, which keeps all of a number's digits.
-- * Redis doesn't roll a failed script back, so hashes are changed in memory and saved last.
-- * The names of keys and fields, and the shapes of values, are the stored format.

local FORMAT = 1
local DAY = 86400000 -- milliseconds, as are all times here
local ARGUMENTS_AT_ONCE = 1000 -- `unpack` is bounded by Lua's stack

local prefix = KEYS[1]
local pack = cmsgpack.pack
local decode = cmsgpack.unpack
local max = math.max
local min = math.min
local floor = math.floor

local now = tonumber(ARGV[2]) -- only a test's clock gives it
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000 + floor(time[2] / 1000)
end

-- Both are by hash and then by field: the values that were read or put, and which of them were put.
local cached = {}
local changed = {}

local function fields_in(by_hash, hash)
  local fields = by_hash[hash]
  if not fields then
    fields = {}
    by_hash[hash] = fields
  end
  return fields
end

-- Returns a field's decoded value, or false if the field is absent.
local function get(hash, field)
  local fields = fields_in(cached, hash)
  local value = fields[field]
  if value == nil then
    value = redis.call('HGET', prefix .. hash, field)
    if value then value = decode(value) end
    fields[field] = value
  end
  return value
end

-- Sets a field in memory, until `save`. A value of false removes the field.
local function put(hash, field, value)
  fields_in(cached, hash)[field] = value
  fields_in(changed, hash)[field] = true
end

-- Adds to a number. One that is no longer above zero is removed.
local function add(hash, field, amount)
  if amount ~= 0 then
    local sum = (get(hash, field) or 0) + amount
    put(hash, field, sum > 0 and sum)
  end
end

-- Adds a row of numbers, or with a `sign` of -1 subtracts it. The first counts calls, and a row that has
-- none left is removed.
local function add_each(hash, field, amounts, sign)
  local sums = get(hash, field) or {}
  for i = 1, #amounts do
    sums[i] = (sums[i] or 0) + sign * amounts[i]
  end
  put(hash, field, sums[1] > 0 and sums)
end

-- Writes every field that was put.
local function save()
  for hash, fields in pairs(changed) do
    local key = prefix .. hash
    local values = cached[hash]
    local to_set = {}
    local to_delete = {}
    for field in pairs(fields) do
      if values[field] then
        to_set[#to_set + 1] = field
        to_set[#to_set + 1] = pack(values[field])
      else
        to_delete[#to_delete + 1] = field
      end
    end
    for i = 1, #to_set, ARGUMENTS_AT_ONCE do
      redis.call('HSET', key, unpack(to_set, i, min(i + ARGUMENTS_AT_ONCE - 1, #to_set)))
    end
    for i = 1, #to_delete, ARGUMENTS_AT_ONCE do
      redis.call('HDEL', key, unpack(to_delete, i, min(i + ARGUMENTS_AT_ONCE - 1, #to_delete)))
    end
  end
  changed = {}
end

-- Returns a whole hash, decoded. It saves first, so that what was put is included.
local function get_all(hash)
  save()
  local flat = redis.call('HGETALL', prefix .. hash)
  local fields = {}
  for i = 1, #flat, 2 do
    fields[flat[i]] = decode(flat[i + 1])
  end
  return fields
end

-- The hashes that callers can grow. Each forgets its fields past an `age`, and its oldest past `most`. The
-- sorted set `ages:HASH` has when each field was last touched. A field may have a key of its own, whose
-- name is `companion` and the field's, and which goes with it.
local AGING = {
  session_buckets = { most = 200000, age = 32 * DAY, companion = 'layers:' },
  session_spend = { most = 200000, age = 32 * DAY },
  turns = { most = 200000, age = 60000 },
  owners = { most = 2000000, age = 32 * DAY },
  imports = { most = 5000000, age = 430 * DAY },
  replicas = { most = 100000, age = 32 * DAY, companion = 'holds:' }, -- only those whose lease ran out
}
local FORGOTTEN_AT_ONCE = 500

local function forget(hash, field)
  redis.call('ZREM', prefix .. 'ages:' .. hash, field)
  put(hash, field, false)
  local companion = AGING[hash].companion
  if companion then redis.call('DEL', prefix .. companion .. field) end
end

-- Notes that a field of an aging hash was used, now or at `time`.
local function touch(hash, field, time)
  local ages = prefix .. 'ages:' .. hash
  local is_new = redis.call('ZADD', ages, time or now, field) == 1
  if is_new and redis.call('ZCARD', ages) > AGING[hash].most then
    local oldest = redis.call('ZRANGE', ages, 0, 0)[1]
    forget(hash, oldest)
  end
end

-- Returns up to `count` members of a sorted set, whose scores are at most `score`.
local function members_up_to(key, score, count)
  return redis.call('ZRANGEBYSCORE', prefix .. key, '-inf', score, 'LIMIT', 0, count)
end

local function forget_aged_fields()
  for hash, aging in pairs(AGING) do
    for _, field in ipairs(members_up_to('ages:' .. hash, now - aging.age, FORGOTTEN_AT_ONCE)) do
      forget(hash, field)
    end
  end
end
