-- The ledger's script, part 3 of 6: daily usage, budgets' accounts, sessions' spend and objects' owners.
--
-- Usage is summed by day and model for three scopes: the org, each team and each key. A scope's rows are
-- in pages of 32 days. A page is a hash whose fields are 'DAY MODEL', and the sorted set `pages` lists them.
--   usage key: { day, team, key, model }
--   totals:    { requests, input, output, cache reads, cache writes, cost, estimated cost }
--   account:   { spent, first day, first day after, measure, patterns of models }
--
-- Invariants:
-- * A call is recorded in all three scopes, under the same name for its model.
-- * A budget's account is opened from those rows. From then on all usage that it covers is added to it, by
--   whichever replica. So it is right even while replicas disagree about the rules.

local PAGE_DAYS = 32
local PAGES_FORGOTTEN_AT_ONCE = 200
local MAX_MODELS_A_DAY = 200 -- for one key; the excess is recorded as ANY_MODEL
local ANY_MODEL = '*'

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

local function page_of(day, scope)
  return 'usage:' .. floor(day / PAGE_DAYS) .. '\n' .. scope
end

-- The scopes are named as by `scope_of` in `specs.py`.
local function key_scope(usage_key)
  return 'key\n' .. usage_key[2] .. '\n' .. usage_key[3]
end

-- Returns a scope's totals from `first_day` until just before `end_day`, for the models that match.
local function sum_rows(scope, first_day, end_day, patterns)
  local sums = { 0, 0, 0, 0, 0, 0, 0 }
  for page = floor(first_day / PAGE_DAYS), floor((end_day - 1) / PAGE_DAYS) do
    for field, totals in pairs(get_all(page_of(page * PAGE_DAYS, scope))) do
      local day, model = field:match('^(%d+) (.*)$') -- nothing, for a field that counts a day's models
      day = tonumber(day)
      if day and day >= first_day and day < end_day and covers(patterns, model) then
        for i = 1, #sums do sums[i] = sums[i] + totals[i] end
      end
    end
  end
  return sums
end

-- Returns what a budget has spent, and opens its account if need be. That also drops the scope's accounts
-- whose periods ended over a day ago.
local function spent_of_account(name, scope, first_day, end_day, measure, patterns)
  local accounts = get('accounts', scope) or {}
  if not accounts[name] then
    local spent = measure_of(sum_rows(scope, first_day, end_day, patterns), measure)
    for other_name, other in pairs(accounts) do
      local other_end_day = other[3]
      if (other_end_day + 1) * DAY <= now then accounts[other_name] = nil end
    end
    accounts[name] = { spent, first_day, end_day, measure, patterns }
    put('accounts', scope, accounts)
  end
  return accounts[name][1]
end

-- Returns the name under which to record a model. Callers choose the names that a wildcard matches, so
-- they are bounded: in a key's page, the field of a bare day counts that day's models.
local function recorded_model(usage_key)
  local day = usage_key[1]
  local model = usage_key[4]
  local page = page_of(day, key_scope(usage_key))
  if get(page, day .. ' ' .. model) then return model end
  local count_field = day .. ''
  if (get(page, count_field) or 0) >= MAX_MODELS_A_DAY then return ANY_MODEL end
  add(page, count_field, 1)
  return model
end

-- Adds totals to the rows and the open accounts of all three scopes, or with a `sign` of -1 takes them
-- back. An import gives `row_model`, to keep its rows' names whatever the bound.
local function record_usage(usage_key, totals, sign, row_model)
  local day = usage_key[1]
  local model = usage_key[4]
  local field = day .. ' ' .. (row_model or recorded_model(usage_key))
  for _, scope in ipairs({ 'org', 'team\n' .. usage_key[2], key_scope(usage_key) }) do
    local page = page_of(day, scope)
    if not get(page, field) then redis.call('ZADD', prefix .. 'pages', floor(day / PAGE_DAYS), page) end
    add_each(page, field, totals, sign)
    local accounts = get('accounts', scope)
    if accounts then
      for _, account in pairs(accounts) do
        local in_period = day >= account[2] and day < account[3]
        if in_period and covers(account[5], model) then
          account[1] = account[1] + sign * measure_of(totals, account[4])
        end
      end
      put('accounts', scope, accounts)
    end
  end
end

-- `session` is a packed session key: { the budget's stored name, the partition, the first day after }.
local function record_session_spend(session, amount)
  add('session_spend', session, amount)
  touch('session_spend', session)
end

-- An object's owners are a list of { team, provider, day }.
local function record_owner(object, team, provider, time)
  local owners = get('owners', object) or {}
  for _, owner in ipairs(owners) do
    if owner[1] == team and owner[2] == provider then return end
  end
  local day = floor(time / DAY)
  owners[#owners + 1] = { team, provider, day }
  put('owners', object, owners)
  touch('owners', object, day * DAY)
end

-- Removes some of the pages that lie wholly before a day.
local function forget_usage_before(day)
  for _, page in ipairs(members_up_to('pages', floor(day / PAGE_DAYS) - 1, PAGES_FORGOTTEN_AT_ONCE)) do
    redis.call('UNLINK', prefix .. page)
    redis.call('ZREM', prefix .. 'pages', page)
  end
end
