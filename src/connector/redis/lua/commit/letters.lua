-- Dead letters. A member of their index is a letter's identity, then its stream id.

-- Removes the letters whose member starts with `prefix`, and tells whether there were any.
local function remove_letters(prefix)
  local dead, index, removed = KEYS[plan.dead], KEYS[plan.dead_index], 0
  for _, member in ipairs(call('ZRANGEBYLEX', index, '[' .. prefix, '(' .. prefix .. '\255')) do
    removed = removed + call('XDEL', dead, member:sub(#prefix):match(' (%S+)$'))
    call('ZREM', index, member)
  end
  return removed > 0
end

-- An operation has the prefix of a letter that it depends on and removes, or false; the prefix that it removes; and
-- the fields of the letter to append under that prefix, if any.
local function file_letters(operations)
  for _, operation in ipairs(operations) do
    if not operation[1] or remove_letters(operation[1]) then
      remove_letters(operation[2])
      if operation[3] then
        local id = call('XADD', KEYS[plan.dead], '*', unpack(operation, 3))
        call('ZADD', KEYS[plan.dead_index], '0', operation[2] .. id)
      end
    end
  end
end

