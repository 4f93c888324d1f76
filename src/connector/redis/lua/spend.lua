-- KEYS  a day's counters
-- ARGV  the seconds for which to keep them, then a name and an amount, and so on
for i = 2, #ARGV, 2 do redis.call('HINCRBYFLOAT', KEYS[1], ARGV[i], ARGV[i + 1]) end
return redis.call('EXPIRE', KEYS[1], ARGV[1])
