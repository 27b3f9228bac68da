-- What the gateway can ask for. ARGV is the operation, the time or '', and its packed arguments.

local operations = {}

local function ledger()
  local found = get('ledger', 'ledger')
  if found and found.format ~= FORMAT then
    error({ err = 'FORMAT ' .. found.format })
  end
  return found
end

-- Starts a replica off, or back in after a fault. From here on only the batch `number` + 1 can apply, so
-- one that was given up on can't run late, and the answer says for certain which was the last to run.
function operations.join(replica, number, lease, new_id)
  local found = ledger()
  if not found then put('ledger', 'ledger', { format = FORMAT, id = new_id }) end
  local record = get('replicas', replica) or { applied = 0, reply = {}, joined = 0 }
  if number > record.joined then
    record.joined, record.next = number, number + 1
    put('replicas', replica, record)
    if not record.expired then redis.call('ZADD', prefix .. 'leases', now + lease, replica) end
  end
  return { now, ledger().id, record.applied, record.reply }
end

local function apply_spend(usage, sessions, owners)
  for entry, totals in pairs(usage) do book(entry, totals, 1) end
  for session, amount in pairs(sessions) do book_session(pack(session), amount) end
  for _, owner in ipairs(owners) do record_owner(owner[1], owner[2], owner[3], now) end
end

local function apply_holds(replica, held, expected, owed)
  local holds = 'holds:' .. replica
  for name, amount in pairs(held) do hold(replica, name, amount) end
  for entry, amounts in pairs(expected) do add_each(holds, 'u' .. pack(entry), amounts, 1) end
  for session, amount in pairs(owed) do add(holds, 's' .. pack(session), amount) end
end

local function apply_rates(refunds, takes)
  for hold_of, scaled in pairs(refunds) do refund(open_bucket(unpack(hold_of[1])), scaled, hold_of[2]) end
  for spec, scaled in pairs(takes) do take(open_bucket(unpack(spec)), scaled) end
end

-- One batch: what has ended, and then the calls that wait to begin. It runs once or not at all.
function operations.exchange(replica, number, lease, restate, sweep_before, spend, holds, rates, plans, calls)
  local record = ledger() and get('replicas', replica)
  if not record or record.next ~= number then return false end
  -- The first write, at which a Redis that is full or read-only stops a script.
  redis.call('ZADD', prefix .. 'leases', now + lease, replica)
  if restate then clear_holds(replica, record) end
  apply_spend(unpack(spend))
  apply_holds(replica, unpack(holds))
  apply_rates(unpack(rates))
  if sweep_before then
    for _, other in due('leases', now, 20) do expire(other) end
    forget_the_old()
    forget_usage_before(sweep_before)
  end

  local opened, entries, verdicts, numbers = {}, {}, {}, {}
  for i, plan in ipairs(plans) do
    opened[i], entries[i] = open_plan(plan[1]), 'u' .. pack(plan[2])
  end
  for i, call in ipairs(calls) do
    verdicts[i] = admit(replica, opened[call[1]], entries[call[1]], call[2], call[3], call[4])
  end
  for i, plan in ipairs(opened) do numbers[i] = standings(plan) end
  close_counters(replica)

  record.applied, record.next, record.reply = number, number + 1, { now, verdicts, numbers }
  put('replicas', replica, record)
  return record.reply
end

function operations.leave(replica)
  expire(replica)
  forget('replicas', replica)
  return true
end

function operations.standings(specs)
  return standings(open_plan(specs))
end

function operations.totals(scopes, first, stop)
  local totals = {}
  for i, scope in ipairs(scopes) do totals[i] = sum_rows(scope, first, stop, {}) end
  return totals
end

-- Team, key, tokens and cost, for what live replicas hold.
function operations.held()
  local rows = {}
  for _, replica in ipairs(redis.call('ZRANGE', prefix .. 'leases', 0, -1)) do
    for field, value in pairs(get_all('holds:' .. replica)) do
      if field:sub(1, 1) == 'u' then
        local entry = decode(field:sub(2))
        rows[#rows + 1] = { entry[2], entry[3], value[7], value[8] }
      end
    end
  end
  return rows
end

function operations.owners(objects)
  local rows = {}
  for _, object in ipairs(objects) do
    for _, owner in ipairs(get('owners', object) or {}) do rows[#rows + 1] = { object, owner[1], owner[2] } end
  end
  return rows
end

-- Some of the pages from one day's to another's, whose names go on with `kind`.
function operations.pages(first, last, kind, cursor)
  local pattern = 'usage:*[0-9]\n' .. kind .. '\n*'
  local found, pages = redis.call('ZSCAN', prefix .. 'pages', cursor, 'MATCH', pattern, 'COUNT', 2000), {}
  for i = 1, #found[2], 2 do
    local page = tonumber(found[2][i + 1])
    if page >= floor(first / PAGE_DAYS) and page <= floor(last / PAGE_DAYS) then
      pages[#pages + 1] = found[2][i]
    end
  end
  return { found[1], pages }
end

function operations.rows(pages)
  local rows = {}
  for _, page in ipairs(pages) do
    local team, key = page:match('^[^\n]*\nkey\n([^\n]*)\n(.*)$')
    for field, totals in pairs(team and get_all(page) or {}) do
      local day, model = field:match('^(%d+) (.*)$')
      local entry = day and { tonumber(day), team, key, model }
      if entry then rows[#rows + 1] = { entry, totals, get('imports', pack(entry)) } end
    end
  end
  return rows
end

function operations.scan(hash, cursor)
  local found, rows = redis.call('HSCAN', prefix .. hash, cursor, 'COUNT', 1000), {}
  for i = 1, #found[2], 2 do
    local field, value = found[2][i], decode(found[2][i + 1])
    rows[#rows + 1] = hash == 'owners' and { field, value } or { decode(field), value, get('imports', field) }
  end
  return { found[1], rows }
end

-- What is new in a row from another ledger. `shares` are its amounts by the ledger that first counted them.
local function unseen(entry, shares, present)
  local own, field = ledger().id, pack(entry)
  local imported, counted_here, added = get('imports', field) or {}, {}, {}
  for i, amount in ipairs(present or {}) do
    for _, amounts in pairs(imported) do amount = amount - amounts[i] end
    counted_here[i] = max(amount, 0)
  end
  imported[own] = counted_here
  for origin, amounts in pairs(shares) do
    local counted = imported[origin] or {}
    for i, amount in ipairs(amounts) do
      local before = counted[i] or 0
      added[i], counted[i] = (added[i] or 0) + max(amount - before, 0), max(amount, before)
    end
    imported[origin] = counted
  end
  imported[own] = nil
  if next(imported) then
    touch('imports', field)
    put('imports', field, imported)
  end
  return added
end

function operations.take_in(usage, sessions, owners)
  if not ledger() then return false end
  for _, row in ipairs(usage) do
    local entry = row[1]
    local present = get(page_of(entry[1], key_scope(entry)), entry[1] .. ' ' .. entry[4])
    book(entry, unseen(entry, row[2], present), 1, entry[4])
  end
  for _, row in ipairs(sessions) do
    local session = pack(row[1])
    book_session(session, unseen(row[1], row[2], { get('session_spend', session) or 0 })[1])
  end
  for _, row in ipairs(owners) do record_owner(row[1], row[2], row[3], row[4] * DAY) end
  return true
end

local result = operations[ARGV[1]](unpack(decode(ARGV[3])))
close_buckets()
save()
return pack(result)
