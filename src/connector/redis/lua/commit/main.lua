-- One transaction, or one stage of it. Redis never rolls back, so everything is checked before anything is written.
-- It returns an outcome and its details, which commit/call.rs reads.

local heads, bodies, outputs = plan.heads or NONE, plan.bodies or NONE, plan.outputs or NONE
local commands, checkpoint = plan.commands or NONE, KEYS[plan.checkpoint]

local function count_letters() return plan.dead and call('XLEN', KEYS[plan.dead]) or 0 end

local format = checkpoint and call('HGET', checkpoint, 'format')
if format and format ~= '2' and format ~= '1' then return { 'format', format } end

if plan.fences then
  local is_applied = true
  for _, fence in ipairs(plan.fences) do
    local held, expected = call('HGET', checkpoint, fence[1]) or '', fence[2]
    if held ~= plan.epoch then
      if expected and held ~= expected then return { 'fenced', 0 } end
      is_applied = false
    end
  end
  if is_applied then return { 'applied before', count_letters() } end
end

local applied, conflicts = compare_versions(#heads)
if applied[1] or conflicts[1] then return { 'versions', { applied, conflicts } } end

if outputs[1] then
  local first = #heads + #bodies + 1
  local may_set = is_allowed('SET', KEYS[first], '') and is_allowed('MSET', KEYS[first], '')
  if not (may_set and hold_no_other_type(first - 1, #outputs)) then return { 'not plain', 0 } end
end

local accepted, refusals = try_writes(plan.writes or NONE)
if refusals[1] then return { 'refused', refusals } end
if not plan.applies then return { 'applied', count_letters() } end

if #heads > 0 then
  need('MSET', KEYS[1], '')
  need('SET', KEYS[1], '')
  need('DEL', KEYS[1])
  need('PEXPIRE', KEYS[1], '')
  need('PERSIST', KEYS[1])
end
if plan.index or plan.claims or plan.letters then
  need('HSET', checkpoint, '', '')
  need('HDEL', checkpoint, '')
  need('HINCRBY', checkpoint, '', '')
  need('ZADD', checkpoint, '', '')
  need('ZREM', checkpoint, '')
end
if plan.letters then
  need('ZRANGEBYLEX', checkpoint, '', '')
  need('XADD', checkpoint, '', '', '')
  need('XDEL', checkpoint, '')
  need('XLEN', checkpoint)
end
for _, command in ipairs(commands) do
  if not known_commands[command[1]] then need(command[1], KEYS[command[2]], unpack(command, 3)) end
  known_commands[command[1]] = true
end

-- A full Redis refuses only a script's first write, and only if that write can use memory. So one such goes first.
if format == '1' then
  -- Redis has gone back to a snapshot from before the upgrade, which the next start repeats.
  call('HSET', checkpoint, 'format', '2', 'upgrade', 'pending')
elseif plan.grows and checkpoint then
  call('HSETNX', checkpoint, 'format', '2')
elseif plan.grows and KEYS[1] then
  local reply = pcall_redis('SETRANGE', KEYS[1], '0', '')
  if is_error(reply) and not reply.err:find('WRONGTYPE') then return reply end
end

-- Subscribers hear nothing before the script ends. Going first, a channel that Redis 6 forbids leaves no write behind.
local failure = make_writes(accepted.notices) or make_writes(accepted)
if failure then return { 'refused', { failure } } end
set_strings(#heads + #bodies, outputs, plan.output_ttls or NONE)
keep_claims(accepted.claims)
file_letters(plan.letters or NONE)
if plan.index_changes then
  set_entries(KEYS[plan.index], KEYS[plan.entries], KEYS[plan.expiries], plan.index_changes, plan.keeps_old_members)
end
-- Bodies go first, so that none outlives its head.
set_strings(#heads, bodies, plan.body_ttls or NONE)
set_strings(0, heads, plan.head_ttls or NONE)
for _, command in ipairs(commands) do call(command[1], KEYS[command[2]], unpack(command, 3)) end
return { 'applied', count_letters() }
