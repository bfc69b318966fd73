-- One tenant's shared limits, changed atomically and by the store's clock.
-- KEYS: its buckets (a hash), its leases (a sorted set, scored by when they lapse).
-- ARGV: "admit", "spend", "settle" or "renew"; the lease; its lifetime in ms; max concurrent;
--       then rate per minute, burst and cost, for requests and for tokens.
local action, lease, lifetime, max_concurrent = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

if action == 'renew' then
  redis.call('ZADD', KEYS[2], 'XX', now + lifetime, lease)
  redis.call('PEXPIRE', KEYS[2], lifetime)
  return {0, 0, 0}
end
-- Only a lease that was admitted can be settled, and only once.
if action == 'settle' and redis.call('ZREM', KEYS[2], lease) == 0 then
  return {0, 0, 0}
end
if action == 'spend' and not redis.call('ZSCORE', KEYS[2], lease) then
  return {0, 0, 0}
end

local refused, buckets = 0, {}
for i, name in ipairs({'requests', 'tokens'}) do
  local rate, burst, cost = tonumber(ARGV[2 + 3 * i]), tonumber(ARGV[3 + 3 * i]), tonumber(ARGV[4 + 3 * i])
  local level = 0
  if rate > 0 then
    local saved = redis.call('HMGET', KEYS[1], name, name .. '_at')
    local idle = math.max(0, now - (tonumber(saved[2]) or now))
    level = math.min(burst, (tonumber(saved[1]) or burst) + idle * rate / 60000)
    if action == 'admit' and refused == 0 and cost > 0 and cost > level then
      refused = i
    end
  end
  buckets[i] = {name = name, rate = rate, burst = burst, cost = cost, level = level}
end

if action == 'admit' then
  redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
  if refused == 0 and max_concurrent > 0 and redis.call('ZCARD', KEYS[2]) >= max_concurrent then
    refused = 3
  end
  if refused == 0 then
    redis.call('ZADD', KEYS[2], now + lifetime, lease)
    redis.call('PEXPIRE', KEYS[2], lifetime)
  end
end

for _, bucket in ipairs(buckets) do
  if refused == 0 and bucket.rate > 0 then
    bucket.level = math.min(bucket.burst, bucket.level - bucket.cost)
    redis.call('HSET', KEYS[1], bucket.name, bucket.level, bucket.name .. '_at', now)
    -- A full bucket needs no entry.
    local until_full = math.min(1e12, math.ceil((bucket.burst - bucket.level) / bucket.rate * 60000) + 1000)
    if redis.call('PTTL', KEYS[1]) < until_full then
      redis.call('PEXPIRE', KEYS[1], until_full)
    end
  end
end
-- Numbers go back as integers, so requests are counted in thousandths.
return {refused, math.floor(buckets[1].level * 1000), math.floor(buckets[2].level)}
