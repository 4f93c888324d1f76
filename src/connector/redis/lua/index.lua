-- Changes to the index, for the commit and prune scripts. An entry is stored as a MessagePack list: its size, the
-- time from which it may be pruned or false, then its members.

local ENTRY_SIZE, ENTRY_UNTIL, FIRST_MEMBER = 1, 2, 3

-- An entry with the members of both, which lasts as long as either.
local function merge_entries(old, new)
  local has = {}
  for i = FIRST_MEMBER, #new do has[new[i]] = true end
  for i = FIRST_MEMBER, #old do
    if not has[old[i]] then new[#new + 1] = old[i] end
  end
  new[ENTRY_SIZE] = math.max(old[ENTRY_SIZE], new[ENTRY_SIZE])
  new[ENTRY_UNTIL] = old[ENTRY_UNTIL] and new[ENTRY_UNTIL] and math.max(old[ENTRY_UNTIL], new[ENTRY_UNTIL])
  return cmsgpack.pack(new)
end

-- `changes` has an id, then the packed entry or false, and so on. `expiries` may be nil if no new entry ends: pruning
-- passes over what is left in it.
local function set_entries(index, entries, expiries, changes, keeps_old)
  local call, growth, absent = redis.call, 0, { 0, false }
  for at = 1, #changes, 2 do
    local id, packed = changes[at], changes[at + 1]
    local held = call('HGET', entries, id)
    if held ~= packed then
      local old, new = held and cmsgpack.unpack(held) or absent, packed and cmsgpack.unpack(packed) or absent
      if keeps_old and held then packed = merge_entries(old, new) end
      if held then
        local stays = {}
        for i = FIRST_MEMBER, #new do stays[new[i]] = true end
        for i = FIRST_MEMBER, #old do
          if not stays[old[i]] then call('ZREM', index, old[i]) end
        end
      end
      for i = FIRST_MEMBER, #new do call('ZADD', index, '0', new[i]) end
      if packed then call('HSET', entries, id, packed) else call('HDEL', entries, id) end
      if new[ENTRY_UNTIL] then
        call('ZADD', expiries, new[ENTRY_UNTIL], 'i' .. id)
      elseif old[ENTRY_UNTIL] and expiries then
        call('ZREM', expiries, 'i' .. id)
      end
      growth = growth + new[ENTRY_SIZE] - old[ENTRY_SIZE]
    end
  end
  if growth ~= 0 and call('HINCRBY', entries, '#bytes', string.format('%d', growth)) == 0 then
    call('HDEL', entries, '#bytes')
  end
end

