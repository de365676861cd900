-- Brings one destination's balance up to date, and takes a credit if asked.
-- KEYS[1] is a hash: 0 and 1 (the accounts), at (last update) and born, in ms.
-- Returns the account's credit in thousandths as it was before spending.
local spend, account = ARGV[1] == '1', tonumber(ARGV[2]) + 1
local earned, earnedOver, refunds = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local start = {tonumber(ARGV[6]), tonumber(ARGV[7])}
local cap, refillPerSecond, lifetime = tonumber(ARGV[8]), tonumber(ARGV[9]), ARGV[10]

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local saved = redis.call('HMGET', KEYS[1], '0', '1', 'at', 'born')
if not saved[4] and not spend then
  return start[account] * 1000 -- a healthy destination has no key
end
local at, born = tonumber(saved[3]) or now, tonumber(saved[4]) or now

-- Calls from before the first failure earn nothing, as in a local budget.
if earnedOver > now - born then
  earned = earned * math.max(0, now - born) / math.max(1, earnedOver)
end

local credit = {}
for i = 1, 2 do
  local c = tonumber(saved[i]) or start[i]
  if c < start[i] then
    c = math.min(start[i], c + math.max(0, now - at) / 1000 * refillPerSecond)
  end
  credit[i] = math.min(cap, c + earned + (i == 2 and refunds or 0))
end

local before = math.floor(credit[account] * 1000)
if spend and before >= 1000 then
  credit[account] = credit[account] - 1
end
redis.call('HSET', KEYS[1], '0', credit[1], '1', credit[2], 'at', now, 'born', born)
if spend then
  redis.call('PEXPIRE', KEYS[1], lifetime)
end
return before
