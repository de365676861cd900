-- Refills one destination's token bucket, applies a batch of deposits, and
-- withdraws one token if requested. Returns the balance before the withdrawal,
-- in thousandths of a token.
--
-- KEYS[1] is a hash with the fields 0 (tokens), at (time of the last update) and
-- born (time of creation). Times are in ms. Replicas of other versions may share
-- it, so other fields and a balance above capacity are preserved.
local withdraw, isProbe = ARGV[1] == '1', ARGV[2] == '1'
local deposit, batchAge, refundCount = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local reserve, capacity, refillInterval, keyTTL = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8]), ARGV[9]

-- Redis converts a returned number to a 64-bit integer, so the result is capped.
-- 0.001 is a tolerance for floating-point rounding error.
local function toThousandths(tokens)
  return math.floor(math.min(tokens, 1e12) * 1000 + 0.001)
end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local stored = redis.call('HMGET', KEYS[1], '0', 'at', 'born')
if not stored[3] and not withdraw then -- a healthy destination has no key
  if isProbe then -- test a write: a read-only or out-of-memory Redis still serves reads
    redis.call('HSET', KEYS[1], 'at', now)
    redis.call('DEL', KEYS[1])
  end
  return toThousandths(reserve)
end
local tokens, updatedAt, createdAt = tonumber(stored[1]) or reserve, tonumber(stored[2]) or now, tonumber(stored[3]) or now

-- As in LocalBudget, calls before the first withdrawal deposit nothing, so a
-- batch that is older than the key is prorated.
if batchAge > now - createdAt then
  deposit = deposit * math.max(0, now - createdAt) / math.max(1, batchAge)
end

local function addTokens(amount, limit)
  tokens = math.max(tokens, math.min(limit, tokens + amount))
end
addTokens(math.max(0, now - updatedAt) / refillInterval, reserve)
addTokens(deposit + refundCount, capacity)

local balance = toThousandths(tokens)
if withdraw and balance >= 1000 then
  tokens = math.max(0, tokens - 1)
end
redis.call('HSET', KEYS[1], '0', tokens, 'at', now, 'born', createdAt)
if withdraw then
  redis.call('PEXPIRE', KEYS[1], keyTTL)
end
return balance
