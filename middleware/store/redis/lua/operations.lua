-- The ledger's script, part 6 of 6: what the gateway can ask for, and the entry point.
--
-- ARGV is the operation, the time or '', and the operation's arguments as one packed array. The answer is
-- packed too. The hash `replicas` has a record for each replica:
--   joined   the number of its last join
--   next     the number of the only batch that can apply
--   applied  the number of the last batch that did, whose answer is `reply`
--   expired  whether its lease has run out
--
-- Invariants:
-- * A batch applies once or not at all, however often and however late it arrives.
-- * Within a batch, spend is recorded before reservations are released, and both before calls are admitted.
-- * An import never counts a call twice.

local LEASES_EXPIRED_AT_ONCE = 20
local PAGES_SCANNED_AT_ONCE = 2000
local FIELDS_SCANNED_AT_ONCE = 1000

local operations = {}

-- Returns the ledger's format and id, or false if there is no ledger. Another format is an error.
local function read_ledger()
  local ledger = get('ledger', 'ledger')
  if ledger and ledger.format ~= FORMAT then
    error({ err = 'FORMAT ' .. ledger.format })
  end
  return ledger
end

-- Starts a replica off, or back in after a fault. From here on only the batch `number` + 1 can apply, so
-- one that was given up on can't run late, and the answer says for certain which was the last to run.
function operations.join(replica, number, lease, id_if_new)
  if not read_ledger() then put('ledger', 'ledger', { format = FORMAT, id = id_if_new }) end
  local record = get('replicas', replica) or { applied = 0, reply = {}, joined = 0 }
  if number > record.joined then
    record.joined = number
    record.next = number + 1
    put('replicas', replica, record)
    if not record.expired then redis.call('ZADD', prefix .. 'leases', now + lease, replica) end
  end
  return { now, read_ledger().id, record.applied, record.reply }
end

-- These three take the fields of `Spend`, `LeaseChanges` and `RateChanges` in `changes.py`.

local function apply_spend(usage, sessions, owners)
  for usage_key, totals in pairs(usage) do record_usage(usage_key, totals, 1) end
  for session_key, amount in pairs(sessions) do record_session_spend(pack(session_key), amount) end
  for _, owner in ipairs(owners) do record_owner(owner[1], owner[2], owner[3], now) end
end

local function apply_lease_changes(replica, reserved, expected, expected_sessions)
  local lease = 'holds:' .. replica
  for name, amount in pairs(reserved) do reserve(replica, name, amount) end
  for usage_key, amounts in pairs(expected) do add_each(lease, 'u' .. pack(usage_key), amounts, 1) end
  for session_key, amount in pairs(expected_sessions) do add(lease, 's' .. pack(session_key), amount) end
end

local function apply_rate_changes(refunds, takes)
  for taken, scaled in pairs(refunds) do
    local bucket_ref = taken[1]
    local taken_at = taken[2]
    refund(open_bucket(unpack(bucket_ref)), scaled, taken_at)
  end
  for bucket_ref, scaled in pairs(takes) do take(open_bucket(unpack(bucket_ref)), scaled) end
end

-- Ends some leases that have run out, and removes some of what is old.
local function sweep(first_kept_day)
  for _, replica in ipairs(members_up_to('leases', now, LEASES_EXPIRED_AT_ONCE)) do expire(replica) end
  forget_aged_fields()
  forget_usage_before(first_kept_day)
end

-- Admits or refuses each call, in order. Returns each call's full counters, and each plan's readings.
--   plan: { specs, usage key }
--   call: { the number of its plan, sizes, expected, mode }
local function admit_all(replica, plans, calls)
  local opened = {}
  local usage_fields = {}
  for i, plan in ipairs(plans) do
    opened[i] = open_plan(plan[1])
    usage_fields[i] = 'u' .. pack(plan[2])
  end
  local full = {}
  for i, call in ipairs(calls) do
    local plan_number = call[1]
    full[i] = admit(replica, opened[plan_number], usage_fields[plan_number], call[2], call[3], call[4])
  end
  local readings = {}
  for i, plan in ipairs(opened) do readings[i] = readings_of(plan) end
  close_counters(replica)
  return full, readings
end

-- Applies one batch: what has ended, and then the calls that wait to begin. It also renews the lease.
-- Returns `Verdicts`, as in `ledger.py`, or false if this is not the batch that is expected.
function operations.exchange(
  replica, number, lease, restate, sweep_before, spend, lease_changes, rate_changes, plans, calls
)
  if not read_ledger() then return false end
  local record = get('replicas', replica)
  if not record or record.next ~= number then return false end
  -- This is the first write, at which a Redis that is full or read-only stops a script.
  redis.call('ZADD', prefix .. 'leases', now + lease, replica)

  if restate then clear_lease(replica, record) end
  apply_spend(unpack(spend))
  apply_lease_changes(replica, unpack(lease_changes))
  apply_rate_changes(unpack(rate_changes))
  if sweep_before then sweep(sweep_before) end
  local full, readings = admit_all(replica, plans, calls)

  record.applied = number
  record.next = number + 1
  record.reply = { now, full, readings }
  put('replicas', replica, record)
  return record.reply
end

-- Ends the lease of a replica that is stopping, and forgets the replica.
function operations.leave(replica)
  expire(replica)
  forget('replicas', replica)
  return true
end

function operations.read_counters(specs)
  return readings_of(open_plan(specs))
end

-- Returns each scope's totals from `first_day` until just before `end_day`.
function operations.totals(scopes, first_day, end_day)
  local totals = {}
  for i, scope in ipairs(scopes) do totals[i] = sum_rows(scope, first_day, end_day, {}) end
  return totals
end

-- Returns rows of { team, key, tokens, cost }, for what the live replicas have reserved.
function operations.held()
  local rows = {}
  for _, replica in ipairs(redis.call('ZRANGE', prefix .. 'leases', 0, -1)) do
    for field, expected in pairs(get_all('holds:' .. replica)) do
      if field:sub(1, 1) == 'u' then
        local usage_key = decode(field:sub(2))
        rows[#rows + 1] = { usage_key[2], usage_key[3], expected[7], expected[8] }
      end
    end
  end
  return rows
end

-- Returns rows of { object, team, provider }.
function operations.owners(objects)
  local rows = {}
  for _, object in ipairs(objects) do
    for _, owner in ipairs(get('owners', object) or {}) do
      rows[#rows + 1] = { object, owner[1], owner[2] }
    end
  end
  return rows
end

-- Returns the next cursor, and the names of some pages from one day's to another's. `scope_kind` is 'team'
-- or 'key'.
function operations.pages(first_day, last_day, scope_kind, cursor)
  local pattern = 'usage:*[0-9]\n' .. scope_kind .. '\n*'
  local next_cursor, flat =
    unpack(redis.call('ZSCAN', prefix .. 'pages', cursor, 'MATCH', pattern, 'COUNT', PAGES_SCANNED_AT_ONCE))
  local names = {}
  for i = 1, #flat, 2 do
    local page = tonumber(flat[i + 1])
    if page >= floor(first_day / PAGE_DAYS) and page <= floor(last_day / PAGE_DAYS) then
      names[#names + 1] = flat[i]
    end
  end
  return { next_cursor, names }
end

-- Returns rows of { usage key, totals, imported or false }, from those of the pages that are a key's.
function operations.rows(pages)
  local rows = {}
  for _, page in ipairs(pages) do
    local team, key = page:match('^[^\n]*\nkey\n([^\n]*)\n(.*)$')
    if team then
      for field, totals in pairs(get_all(page)) do
        local day, model = field:match('^(%d+) (.*)$')
        if day then
          local usage_key = { tonumber(day), team, key, model }
          rows[#rows + 1] = { usage_key, totals, get('imports', pack(usage_key)) }
        end
      end
    end
  end
  return rows
end

-- Returns the next cursor, and some rows: of `owners` { object, owners }, or of `session_spend`
-- { session key, spent, imported or false }.
function operations.scan(hash, cursor)
  local next_cursor, flat =
    unpack(redis.call('HSCAN', prefix .. hash, cursor, 'COUNT', FIELDS_SCANNED_AT_ONCE))
  local rows = {}
  for i = 1, #flat, 2 do
    local field = flat[i]
    local value = decode(flat[i + 1])
    if hash == 'owners' then
      rows[#rows + 1] = { field, value }
    else
      rows[#rows + 1] = { decode(field), value, get('imports', field) }
    end
  end
  return { next_cursor, rows }
end

-- Returns the amounts that are new in a row from another ledger, and notes them as imported. `by_origin`
-- has that row's amounts by the ledger that first counted them, and `present` is our own row, if any.
local function merge_origins(row_key, by_origin, present)
  local own_id = read_ledger().id
  local field = pack(row_key)
  local counted = get('imports', field) or {}

  -- What this ledger didn't import, it counted itself.
  local own = {}
  for i, amount in ipairs(present or {}) do
    for _, imported in pairs(counted) do amount = amount - imported[i] end
    own[i] = max(amount, 0)
  end
  counted[own_id] = own

  local added = {}
  for origin, offered in pairs(by_origin) do
    local amounts = counted[origin] or {}
    for i, amount in ipairs(offered) do
      local before = amounts[i] or 0
      added[i] = (added[i] or 0) + max(amount - before, 0)
      amounts[i] = max(amount, before)
    end
    counted[origin] = amounts
  end

  counted[own_id] = nil
  if next(counted) then
    touch('imports', field)
    put('imports', field, counted)
  end
  return added
end

-- Imports rows of { row key, amounts by origin }, and owners of { object, team, provider, day }. Returns
-- false if there is no ledger.
function operations.take_in(usage, sessions, owners)
  if not read_ledger() then return false end
  for _, row in ipairs(usage) do
    local usage_key, by_origin = unpack(row)
    local day, _, _, model = unpack(usage_key)
    local present = get(page_of(day, key_scope(usage_key)), day .. ' ' .. model)
    record_usage(usage_key, merge_origins(usage_key, by_origin, present), 1, model)
  end
  for _, row in ipairs(sessions) do
    local session_key, by_origin = unpack(row)
    local session = pack(session_key)
    local present = { get('session_spend', session) or 0 }
    record_session_spend(session, merge_origins(session_key, by_origin, present)[1])
  end
  for _, owner in ipairs(owners) do
    local object, team, provider, day = unpack(owner)
    record_owner(object, team, provider, day * DAY)
  end
  return true
end

local result = operations[ARGV[1]](unpack(decode(ARGV[3])))
close_buckets()
save()
return pack(result)
