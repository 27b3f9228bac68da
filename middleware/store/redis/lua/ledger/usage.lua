-- Daily usage, budgets' accounts, sessions' spend and objects' owners.
--
-- Usage is summed by day and model for three scopes: the org, each team and each key. A scope's rows are
-- in pages of 32 days. A page is a hash whose fields are 'DAY MODEL', and the sorted set `pages` lists them
-- by number and then by name. Pages of any other name are listed and forgotten alike.
--   usage key: { day, team, key, model }
--   totals:    { requests, input, output, cache reads, cache writes, cost, estimated cost }
--
-- Invariants:
-- * A call is recorded in all three scopes, under the same name for its model.
-- * A budget's account, which is any range of days, is counted from those rows. From then on all usage that
--   it covers is added to it, by whichever replica. So it is right even while replicas disagree about the
--   rules, and it can be dropped whenever nothing is reserved of it.

local PAGE_DAYS = 32
local TOTALS_WIDTH = 7
local MAX_MODELS_A_DAY = 200 -- for one key; the excess is recorded as ANY_MODEL
local ANY_MODEL = '*'
local UNCOUNTED = -1 -- as an account's spend

-- The measures, numbered as in `limits/rules.py`. The only other that a budget can have is dollars.
local MEASURE_TOKENS = 1
local MEASURE_INPUT = 2
local MEASURE_OUTPUT = 3
local MEASURE_TOTAL = 4

-- What totals count for in one measure.
local function measure_of(totals, measure)
  local input = totals[2] + totals[5] -- fresh input and cache writes
  local output = totals[3]
  if measure == MEASURE_TOKENS then return input + output end
  if measure == MEASURE_INPUT then return input end
  if measure == MEASURE_OUTPUT then return output end
  if measure == MEASURE_TOTAL then return input + output + totals[4] end -- with cache reads
  return totals[6] -- the cost
end

-- Whether a name matches a pattern in which * stands for any text.
local function matches(pattern, name)
  if not pattern:find('*', 1, true) then return pattern == name end
  local first, middle, last = pattern:match('^([^*]*)(.*%*)([^*]*)$')
  if #name < #first + #last or name:sub(1, #first) ~= first or name:sub(#name - #last + 1) ~= last then
    return false
  end
  local rest = name:sub(#first + 1, #name - #last)
  local position = 1
  for piece in middle:gmatch('[^*]+') do
    local _, stop = rest:find(piece, position, true)
    if not stop then return false end
    position = stop + 1
  end
  return true
end

-- Whether a budget with these patterns counts a model. With none it counts all, and any counts ANY_MODEL.
local function covers(patterns, model)
  for _, pattern in ipairs(patterns) do
    if matches(pattern, model) then return true end
  end
  return #patterns == 0 or model == ANY_MODEL
end

-- Returns how the names of a day's pages begin, and how its fields do. Lua is slow to write out a number.
local names_by_day = {}
local function names_of_day(day)
  local names = names_by_day[day]
  if not names then
    names = { string.format('usage:%d\n', floor(day / PAGE_DAYS)), string.format('%d ', day) }
    names_by_day[day] = names
  end
  return names[1], names[2]
end

local substring = string.sub

-- A run of values is quicker to decode than an array of them, so this skips the array's one byte of header.
local function decode_totals(packed)
  return { decode(substring(packed, 2)) }
end

local rows_read = 0 -- by this script, so that a report can stop before it holds up the others

-- Returns a page's fields and packed values, in one list. It saves first, so that what was put is included.
local function read_page(page)
  save()
  local flat = call('HGETALL', prefix .. page)
  rows_read = rows_read + 1 + #flat / 2
  return flat
end

-- Returns a scope's totals from `first_day` until just before `end_day`, for the models that match.
local function sum_rows(scope_name, first_day, end_day, patterns)
  local sums = { 0, 0, 0, 0, 0, 0, 0 }
  for number = floor(first_day / PAGE_DAYS), floor((end_day - 1) / PAGE_DAYS) do
    local flat = read_page('usage:' .. number .. '\n' .. scope_name)
    for i = 1, #flat, 2 do
      local day, model = flat[i]:match('^(%d+) (.*)$') -- nothing, for a field that counts a day's models
      day = tonumber(day)
      if day and day >= first_day and day < end_day and covers(patterns, model) then
        local totals = decode_totals(flat[i + 1])
        for column = 1, #sums do sums[column] = sums[column] + totals[column] end
      end
    end
  end
  return sums
end

local function patterns_of(scope, at)
  return scope[at + KIND] == MODELS_ACCOUNT and get('patterns', full_name(scope, at)) or {}
end

-- Counts what an account has spent, unless that is known.
local function count_account(scope, at)
  if scope[RECOUNTS] ~= ledger.recounts then
    scope[RECOUNTS] = ledger.recounts
    for each = HEADER_WIDTH + 1, scope[COUNTERS_END], COUNTER_WIDTH do
      if scope[each + KIND] >= ACCOUNT then scope[each + SPENT] = UNCOUNTED end
    end
  end
  if scope[at + SPENT] < 0 then
    local totals = sum_rows(name_of[scope], scope[at + FIRST_DAY], scope[at + END_DAY], patterns_of(scope, at))
    scope[at + SPENT] = measure_of(totals, scope[at + MEASURE])
  end
end

-- Adds totals to a scope's row, whose `cell` is given, and to its accounts. A row with no requests is removed.
local function add_to_scope(name, cell, day, model, totals)
  local sums = cell[1]
  if not sums then
    call('ZADD', prefix .. 'pages', floor(day / PAGE_DAYS), names_of_day(day) .. name)
    sums = { 0, 0, 0, 0, 0, 0, 0 }
  end
  for column = 1, TOTALS_WIDTH do sums[column] = sums[column] + totals[column] end
  cell[1] = sums[1] > 0 and sums
  cell[2] = true

  local scope = scopes[name] or open_scope(name)
  for at = HEADER_WIDTH + 1, scope[COUNTERS_END], COUNTER_WIDTH do
    local kind = scope[at + KIND]
    if kind >= ACCOUNT and scope[at + SPENT] >= 0 and day >= scope[at + FIRST_DAY] and day < scope[at + END_DAY] then
      if kind == ACCOUNT or covers(patterns_of(scope, at), model) then
        scope[at + SPENT] = scope[at + SPENT] + measure_of(totals, scope[at + MEASURE])
      end
    end
  end
end

-- Callers choose the names that a wildcard matches, so they are bounded: in a key's page, the field of a
-- bare day counts that day's models. Returns whether one more may be recorded, and then counts it.
local function admit_model(key_page, day)
  local count_field = tostring(day)
  if (get(key_page, count_field) or 0) >= MAX_MODELS_A_DAY then return false end
  add(key_page, count_field, 1)
  return true
end

-- Adds totals, which can be below zero, to the rows and the accounts of all three scopes. An import keeps
-- its rows' names whatever the bound.
local function record_usage(day, team_scope, key_scope, model, totals, is_import)
  local page_start, field_start = names_of_day(day)
  local key_start = prefix .. page_start
  local field = field_start .. model
  local key_row = cell_of(key_start .. key_scope, field, decode_totals)
  if not (key_row[1] or is_import or admit_model(page_start .. key_scope, day)) then
    field = field_start .. ANY_MODEL
    key_row = cell_of(key_start .. key_scope, field, decode_totals)
  end
  add_to_scope(key_scope, key_row, day, model, totals)
  add_to_scope(team_scope, cell_of(key_start .. team_scope, field, decode_totals), day, model, totals)
  add_to_scope('org', cell_of(key_start .. 'org', field, decode_totals), day, model, totals)
end

-- A session key is { the budget's stored name, the partition, the first day after the period }.
local function record_session_spend(session_key, amount)
  local field = pack(session_key)
  add('session_spend', field, amount)
  touch('session_spend', team_of(session_key[2]), field, now)
end

-- An object's owners are a list of { team, provider, day }.
local function record_owner(object, team, provider, day)
  local owners = get('owners', object) or {}
  for _, owner in ipairs(owners) do
    if owner[1] == team and owner[2] == provider then return end
  end
  owners[#owners + 1] = { team, provider, day }
  put('owners', object, owners)
  touch('owners', team, object, day * DAY)
end
