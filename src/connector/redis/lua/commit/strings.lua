-- Strings in bulk: heads, bodies and plain outputs. Each list of values belongs to the KEYS from `offset + 1` on.
-- One command for many keys costs Redis a fraction of one command for each.

local EXACT_OR_EXPIRED, SINCE, EXPECTATION_BYTES = 1, 2, 17

-- The numbers of the heads that have their new version already, and of those that have an unexpected one. A version
-- is two 32-bit halves here, since Lua's numbers do not hold 64 bits.
local function compare_versions(count)
  local applied, conflicts, expectations, read = {}, {}, plan.expectations, struct.unpack
  for from = 1, count, CHUNK do
    local to = min(from + CHUNK - 1, count)
    local heads = plan.heads_are_small and call('MGET', unpack(KEYS, from, to))
    for i = from, to do
      local head
      if heads then head = heads[i - from + 1] else head = pcall_redis('GETRANGE', KEYS[i], '0', '7') end
      local high, low = 0, 0
      if head and #head >= 8 then high, low = read('>II', head) end
      local mode, old_high, old_low, new_high, new_low = read('>BIIII', expectations, (i - 1) * EXPECTATION_BYTES + 1)
      local is_absent = high == 0 and low == 0
      if high == new_high and low == new_low then
        applied[#applied + 1] = i
      elseif mode == SINCE then
        local steps = (high - old_high) % 2 ^ 32 * 2 ^ 32 + (low - old_low)
        local limit = (new_high - old_high) % 2 ^ 32 * 2 ^ 32 + (new_low - old_low)
        if is_absent or steps % 2 ^ 64 >= limit % 2 ^ 64 then conflicts[#conflicts + 1] = i end
      elseif (high ~= old_high or low ~= old_low) and not (is_absent and mode == EXACT_OR_EXPIRED) then
        conflicts[#conflicts + 1] = i
      end
    end
  end
  return applied, conflicts
end

-- Whether each of these names holds a string or nothing. MGET tells that fastest, but copies the values into Lua.
local function hold_no_other_type(offset, count)
  for from = offset + 1, offset + count, CHUNK do
    local to = min(from + CHUNK - 1, offset + count)
    if plan.outputs_are_small then
      local values, strings = call('MGET', unpack(KEYS, from, to)), 0
      for i = 1, #values do
        if values[i] then strings = strings + 1 end
      end
      if strings < #values and strings < call('EXISTS', unpack(KEYS, from, to)) then return false end
    else
      for i = from, to do
        if is_error(pcall_redis('STRLEN', KEYS[i])) then return false end
      end
    end
  end
  return true
end

-- A value is the new string, false to delete it, or true to keep it with a new expiry. A ttl is false for none.
local function set_strings(offset, values, ttls)
  local run, length = {}, 0
  for i = 1, #values do
    local key, value, ttl = KEYS[offset + i], values[i], ttls[i]
    local joins_run = not ttl and value and value ~= true
    if length >= CHUNK or (length > 0 and not joins_run) then
      call('MSET', unpack(run, 1, length))
      length = 0
    end
    if joins_run then
      run[length + 1], run[length + 2], length = key, value, length + 2
    elseif not value then
      call('DEL', key)
    elseif value ~= true then
      call('SET', key, value, 'PX', ttl)
    elseif ttl then
      call('PEXPIRE', key, ttl)
    else
      call('PERSIST', key)
    end
  end
  if length > 0 then call('MSET', unpack(run, 1, length)) end
end

