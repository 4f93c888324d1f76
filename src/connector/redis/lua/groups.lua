-- KEYS  the index
-- ARGV  the text from which groups are not listed
-- Returns the first member and the size of each group. `}` is the character after `|`.
local groups, from = {}, '-'
while true do
  local first = redis.call('ZRANGEBYLEX', KEYS[1], from, '(' .. ARGV[1], 'LIMIT', 0, 1)[1]
  if not first then return groups end
  local beyond = first:match('^[^|]*') .. '}'
  groups[#groups + 1] = { first, redis.call('ZLEXCOUNT', KEYS[1], '[' .. first, '(' .. beyond) }
  from = '[' .. beyond
end
