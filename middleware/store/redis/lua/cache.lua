-- Stores one entry of the cache, and keeps the cache within its size. A script of its own.
-- ARGV: the entry's key, its bytes, its life in milliseconds, its size, and the cache's size.

local prefix, key, life, size, room = KEYS[1], ARGV[1], tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local expiries, sizes = prefix .. 'expiries', prefix .. 'sizes'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local used = tonumber(redis.call('HGET', sizes, 'all')) or 0

-- The ledger may share this Redis, so the cache never brings it near the point where it evicts or refuses.
local memory = redis.pcall('INFO', 'memory')
if type(memory) == 'string' then
  local most, taken = tonumber(memory:match('\nmaxmemory:(%d+)')), tonumber(memory:match('used_memory:(%d+)'))
  if most and taken and most > 0 then room = math.min(room, used + most * 0.7 - taken) end
end

local function drop(old)
  redis.call('ZREM', expiries, old)
  redis.call('DEL', prefix .. old)
  used = used - (tonumber(redis.call('HGET', sizes, old)) or 0)
  redis.call('HDEL', sizes, old)
end

drop(key)
for _, old in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now, 'LIMIT', 0, 100)) do drop(old) end
for _ = 1, 2000 do
  if used + size <= room or size > room then break end
  local soonest = redis.call('ZRANGE', expiries, 0, 0)[1]
  if soonest then drop(soonest) else used = 0 end
end
if used + size <= room then
  redis.call('SET', prefix .. key, ARGV[2], 'PX', ARGV[3])
  redis.call('ZADD', expiries, now + life, key)
  redis.call('HSET', sizes, key, size)
  used = used + size
end
redis.call('HSET', sizes, 'all', math.max(used, 0))
