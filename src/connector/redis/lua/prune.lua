-- KEYS  the expiries, the claims, the index and its entries
-- ARGV  the Unix millisecond before which things are over, and the limit
local call, pruned, limit = redis.call, 0, tonumber(ARGV[2])
repeat
  local over = call('ZRANGEBYSCORE', KEYS[1], '-inf', '(' .. ARGV[1], 'LIMIT', 0, limit - pruned)
  for _, member in ipairs(over) do
    local id = member:sub(2)
    call('ZREM', KEYS[1], member)
    if member:sub(1, 1) == 'c' then
      pruned = pruned + call('HDEL', KEYS[2], id)
    else
      local entry = call('HGET', KEYS[4], id)
      if entry and cmsgpack.unpack(entry)[ENTRY_UNTIL] then
        set_entries(KEYS[3], KEYS[4], nil, { id, false })
        pruned = pruned + 1
      end
    end
  end
until pruned >= limit or not over[1]
return pruned
