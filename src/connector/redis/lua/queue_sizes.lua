-- KEYS  a key's queue
-- ARGV  the first number's high and low 32 bits, how many numbers follow from it, and the bytes after which to stop
-- Returns each entry's bytes, up to the first that is missing. It reads no value.
local sizes, high, low, room = {}, tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[4])
for i = 1, tonumber(ARGV[3]) do
  local number = low + i - 1
  local field = string.format('%08x%08x', high + math.floor(number / 2 ^ 32), number % 2 ^ 32)
  local size = redis.call('HSTRLEN', KEYS[1], field)
  if size == 0 and redis.call('HEXISTS', KEYS[1], field) == 0 then break end
  sizes[i], room = size, room - size
  if room <= 0 then break end
end
return sizes
