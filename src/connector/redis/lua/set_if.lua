-- KEYS  a hash
-- ARGV  a field, the value that it must have or '' for none, then the fields and values to set
if (redis.call('HGET', KEYS[1], ARGV[1]) or '') ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV, 3))
return 1
