-- KEYS  the instances. A value is the Unix millisecond at which it ends, a space and the report.
-- ARGV  an instance, its report and its ttl in milliseconds; or nothing, to get the reports that have not ended
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if ARGV[3] == '0' then
  redis.call('HDEL', KEYS[1], ARGV[1])
elseif ARGV[1] then
  redis.call('HSET', KEYS[1], ARGV[1], string.format('%d ', now + ARGV[3]) .. ARGV[2])
end
local reports, fields = {}, redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do
  local ends, report = fields[i + 1]:match('^(%d+) (.*)')
  if (tonumber(ends) or 0) > now then
    if not ARGV[1] then reports[#reports + 1] = { fields[i], report } end
  elseif ARGV[1] then
    redis.call('HDEL', KEYS[1], fields[i])
  end
end
return reports
