-- KEYS  a head and its body, and so on
-- ARGV  the bytes after which to stop
-- Returns a MessagePack list of each state's bytes without its version, or -1 if there is none. It reads no value.
local KEYS, call, type, sizes, room = KEYS, redis.pcall, type, {}, tonumber(ARGV[1])
for i = 1, #KEYS / 2 do
  local head, size = call('STRLEN', KEYS[2 * i - 1]), -1
  if head ~= 0 then
    -- Whatever stops STRLEN is left for MGET to report.
    local body = call('STRLEN', KEYS[2 * i])
    size = (type(head) == 'number' and head > 8 and head - 8 or 0) + (type(body) == 'number' and body or 0)
    room = room - size
  end
  sizes[i] = size
  if room <= 0 then break end
end
return cmsgpack.pack(sizes)
