-- Stores one entry of the cache, and keeps the cache within its size. It is a script of its own, which
-- `redis/cache.py` calls. Reading a short entry is a plain GETRANGE.
--
-- ARGV: the entry's key, its bytes, its life in milliseconds, its size, the cache's size, and the team.
--
-- Invariants:
-- * Each entry is a key with a TTL. The sorted set `expiries` has when each ends, and the hash `sizes` has
--   the size of each, and their sum as `all`. An entry is counted until this script drops it.
-- * The hash `owners` has 'SIZE TEAM' for each entry, `expiries:TEAM` has when a team's end, and `teams` scores
--   each team by its bytes. Their sum is `owned` in `sizes`. An entry that release 0.1.0 stored has no owner.
-- * To make room, the team that has most, with the new entry counted, loses the entries that expire soonest.
--   An entry that still doesn't fit is not stored.

local SHARE_OF_MAXMEMORY = 0.7
local EXPIRED_DROPPED_AT_ONCE = 100
local EVICTED_AT_ONCE = 500

local prefix = KEYS[1]
local key = ARGV[1]
local life = tonumber(ARGV[3])
local size = tonumber(ARGV[4])
local capacity = tonumber(ARGV[5])
local team = ARGV[6]

local expiries = prefix .. 'expiries'
local sizes = prefix .. 'sizes'
local owners = prefix .. 'owners'
local teams = prefix .. 'teams'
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

local function count_for(owner, change)
  redis.call('HINCRBY', sizes, 'owned', change)
  if tonumber(redis.call('ZINCRBY', teams, change, owner)) <= 0 then redis.call('ZREM', teams, owner) end
end

local function drop(old_key)
  local old_size, owner = (redis.call('HGET', owners, old_key) or ''):match('^(%d+) (.*)$')
  if owner then
    count_for(owner, -old_size)
    redis.call('ZREM', expiries .. ':' .. owner, old_key)
    redis.call('HDEL', owners, old_key)
  end
  redis.call('ZREM', expiries, old_key)
  redis.call('DEL', prefix .. old_key)
  used = used - (tonumber(redis.call('HGET', sizes, old_key)) or 0)
  redis.call('HDEL', sizes, old_key)
end

-- Returns the key of the entry that is to make room, or nothing if the new one is to be left out.
local function next_to_go()
  local has_most, most = unpack(redis.call('ZREVRANGE', teams, 0, 0, 'WITHSCORES'))
  most = tonumber(most) or 0
  local own = (tonumber(redis.call('ZSCORE', teams, team)) or 0) + size
  if own >= most then has_most = team end
  local unowned = used - (tonumber(redis.call('HGET', sizes, 'owned')) or 0)
  if unowned > most then return redis.call('ZRANGE', expiries, 0, 0)[1] end
  return redis.call('ZRANGE', expiries .. ':' .. has_most, 0, 0)[1]
end

drop(key)
local expired = redis.call('ZRANGEBYSCORE', expiries, '-inf', now, 'LIMIT', 0, EXPIRED_DROPPED_AT_ONCE)
for _, old_key in ipairs(expired) do drop(old_key) end

for _ = 1, EVICTED_AT_ONCE do
  if used + size <= capacity or size > capacity then break end
  local old_key = next_to_go()
  if not old_key then
    if redis.call('ZCARD', expiries) == 0 then used = 0 end -- there are no entries, so the sum was wrong
    break
  end
  drop(old_key)
end

if used + size <= capacity then
  redis.call('SET', prefix .. key, ARGV[2], 'PX', ARGV[3])
  redis.call('ZADD', expiries, now + life, key)
  redis.call('HSET', sizes, key, size)
  redis.call('HSET', owners, key, size .. ' ' .. team)
  redis.call('ZADD', expiries .. ':' .. team, now + life, key)
  count_for(team, size)
  used = used + size
end
redis.call('HSET', sizes, 'all', math.max(used, 0))
