-- Usage by day and model, for the org, each team and each key, in pages of 32 days.
--
-- A budget's account is opened from those rows, and from then on every booking that it covers is added
-- to it, by whichever replica. So it is right even while replicas disagree about the rules.
-- Totals are: requests, input, output, cache reads, cache writes, cost, estimated cost.

local PAGE_DAYS = 32
local MAX_MODELS_A_DAY, ANY_MODEL = 200, '*'

-- The measures are numbered as in `rules.py`.
local function measure_of(totals, measure)
  local input = totals[2] + totals[5]
  if measure == 1 then return input + totals[3] end
  if measure == 2 then return input end
  if measure == 3 then return totals[3] end
  if measure == 4 then return input + totals[3] + totals[4] end
  return totals[6]
end

local function matches(pattern, name)
  if not pattern:find('*', 1, true) then return pattern == name end
  local first, middle, last = pattern:match('^([^*]*)(.*%*)([^*]*)$')
  if #name < #first + #last or name:sub(1, #first) ~= first or name:sub(#name - #last + 1) ~= last then
    return false
  end
  local rest, position = name:sub(#first + 1, #name - #last), 1
  for piece in middle:gmatch('[^*]+') do
    local _, stop = rest:find(piece, position, true)
    if not stop then return false end
    position = stop + 1
  end
  return true
end

local function covers(patterns, model)
  for _, pattern in ipairs(patterns) do
    if matches(pattern, model) then return true end
  end
  return #patterns == 0 or model == ANY_MODEL
end

local function page_of(day, scope)
  return 'usage:' .. floor(day / PAGE_DAYS) .. '\n' .. scope
end

local function key_scope(entry)
  return 'key\n' .. entry[2] .. '\n' .. entry[3]
end

local function sum_rows(scope, first, stop, patterns)
  local sums = { 0, 0, 0, 0, 0, 0, 0 }
  for page = floor(first / PAGE_DAYS), floor((stop - 1) / PAGE_DAYS) do
    for field, totals in pairs(get_all(page_of(page * PAGE_DAYS, scope))) do
      local day, model = field:match('^(%d+) (.*)$')
      day = tonumber(day)
      if day and day >= first and day < stop and covers(patterns, model) then
        for i = 1, 7 do sums[i] = sums[i] + totals[i] end
      end
    end
  end
  return sums
end

local function open_account(name, scope, first, stop, measure, patterns)
  local accounts = get('accounts', scope) or {}
  if not accounts[name] then
    local spent = measure_of(sum_rows(scope, first, stop, patterns), measure)
    for other, account in pairs(accounts) do
      if (account[3] + 1) * DAY <= now then accounts[other] = nil end
    end
    accounts[name] = { spent, first, stop, measure, patterns }
    put('accounts', scope, accounts)
  end
  return accounts[name]
end

-- Callers choose the names that a wildcard matches. A page's field for a bare day counts its rows.
local function booked_name(entry)
  local day, model = entry[1], entry[4]
  local page = page_of(day, key_scope(entry))
  if get(page, day .. ' ' .. model) then return model end
  if (get(page, day .. '') or 0) >= MAX_MODELS_A_DAY then return ANY_MODEL end
  add(page, day .. '', 1)
  return model
end

local function book(entry, totals, sign, name)
  local day, model = entry[1], entry[4]
  local field = day .. ' ' .. (name or booked_name(entry))
  for _, scope in ipairs({ 'org', 'team\n' .. entry[2], key_scope(entry) }) do
    local page = page_of(day, scope)
    if not get(page, field) then redis.call('ZADD', prefix .. 'pages', floor(day / PAGE_DAYS), page) end
    add_each(page, field, totals, sign)
    local accounts = get('accounts', scope)
    if accounts then
      for _, account in pairs(accounts) do
        if day >= account[2] and day < account[3] and covers(account[5], model) then
          account[1] = account[1] + sign * measure_of(totals, account[4])
        end
      end
      put('accounts', scope, accounts)
    end
  end
end

local function book_session(session, amount)
  add('session_spend', session, amount)
  touch('session_spend', session)
end

local function record_owner(object, team, provider, time)
  local owners = get('owners', object) or {}
  for _, owner in ipairs(owners) do
    if owner[1] == team and owner[2] == provider then return end
  end
  owners[#owners + 1] = { team, provider, floor(time / DAY) }
  put('owners', object, owners)
  touch('owners', object, owners[#owners][3] * DAY)
end

local function forget_usage_before(day)
  for _, page in due('pages', floor(day / PAGE_DAYS) - 1, 200) do
    redis.call('UNLINK', prefix .. page)
    redis.call('ZREM', prefix .. 'pages', page)
  end
end
