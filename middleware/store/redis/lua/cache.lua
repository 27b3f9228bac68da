-- Stores one entry of the cache, and keeps the cache within its size. It is a script of its own, which
-- `redis/cache.py` calls. Reading an entry is a plain GET.
--
-- ARGV: the entry's key, its bytes, its life in milliseconds, its size, and the cache's size.
--
-- Invariants:
-- * Each entry is a key with a TTL. The sorted set `expiries` has when each ends, and the hash `sizes` has
--   the size of each, and their sum as `all`. An entry is counted until this script drops it.
-- * To make room, the entries that expire soonest go. An entry that still doesn't fit is not stored.

local SHARE_OF_MAXMEMORY = 0.7
local EXPIRED_DROPPED_AT_ONCE = 100
local EVICTED_AT_ONCE = 2000

local prefix = KEYS[1]
local key = ARGV[1]
local life = tonumber(ARGV[3])
local size = tonumber(ARGV[4])
local capacity = tonumber(ARGV[5])

local expiries = prefix .. 'expiries'
local sizes = prefix .. 'sizes'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local used = tonumber(redis.call('HGET', sizes, 'all')) or 0

-- The ledger may share this Redis, so the cache never brings it near the point where it evicts or refuses.
local memory = redis.pcall('INFO', 'memory')
if type(memory) == 'string' then
  local maxmemory = tonumber(memory:match('\nmaxmemory:(%d+)'))
  local used_memory = tonumber(memory:match('used_memory:(%d+)'))
  if maxmemory and used_memory and maxmemory > 0 then
    capacity = math.min(capacity, used + maxmemory * SHARE_OF_MAXMEMORY - used_memory)
  end
end

local function drop(old_key)
  redis.call('ZREM', expiries, old_key)
  redis.call('DEL', prefix .. old_key)
  used = used - (tonumber(redis.call('HGET', sizes, old_key)) or 0)
  redis.call('HDEL', sizes, old_key)
end

drop(key)
local expired = redis.call('ZRANGEBYSCORE', expiries, '-inf', now, 'LIMIT', 0, EXPIRED_DROPPED_AT_ONCE)
for _, old_key in ipairs(expired) do drop(old_key) end

for _ = 1, EVICTED_AT_ONCE do
  if used + size <= capacity or size > capacity then break end
  local soonest = redis.call('ZRANGE', expiries, 0, 0)[1]
  if soonest then
    drop(soonest)
  else
    used = 0 -- there are no entries, so the sum was wrong
  end
end

if used + size <= capacity then
  redis.call('SET', prefix .. key, ARGV[2], 'PX', ARGV[3])
  redis.call('ZADD', expiries, now + life, key)
  redis.call('HSET', sizes, key, size)
  used = used + size
end
redis.call('HSET', sizes, 'all', math.max(used, 0))
