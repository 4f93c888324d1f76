-- KEYS  the erasures
-- ARGV  hashes of 16 bytes, joined
-- Returns the number, from 0, and the note of each that is there.
local found, hashes = {}, ARGV[1]
if redis.call('EXISTS', KEYS[1]) == 0 then return found end
for i = 0, #hashes / 16 - 1 do
  local note = redis.call('HGET', KEYS[1], hashes:sub(16 * i + 1, 16 * i + 16))
  if note then found[#found + 1] = { i, note } end
end
return found
