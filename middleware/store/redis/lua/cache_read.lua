-- Reads a page of a long entry of the cache. It is a script of its own, which `redis/cache.py` calls.
--
-- ARGV: the entry's key, and the first and the last byte. It returns the page, and when the entry expires,
-- by which the caller can tell that it was replaced between two pages.

local prefix = KEYS[1]
local key = ARGV[1]
return { redis.call('GETRANGE', prefix .. key, ARGV[2], ARGV[3]), redis.call('ZSCORE', prefix .. 'expiries', key) }
