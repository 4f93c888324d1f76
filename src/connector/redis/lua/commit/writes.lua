-- The users' writes that are not plain strings. They are first tried on a model of the names and claims that they
-- touch, and only made once none is refused.

local COMMIT, NUMBER, NAME, TYPE, ROLE, PART, CLAIM, DIMENSION, COMMAND = 1, 2, 3, 4, 5, 6, 7, 8, 9
local PUT, RENEW, DELETE = 0, 1, 2
local KEYLESS, UNORDERED = '\0\0\0\0\0\0\0\0', '\0\0\0\0\0\0\0\0'

-- `shapes` has each name's type, `parts` whether a field or member was last put or deleted, and `claims` each
-- target's claim. `undo` lists what the present commit has changed in them.
local shapes, claims, undo = {}, {}, {}

local function change(model, key, value)
  undo[#undo + 1] = { model, key, model[key] }
  model[key] = value
end

local function shape_of(name)
  if shapes[name] then return shapes[name] end
  local shape = { type = call('TYPE', name).ok, dimension = 0, parts = {}, is_stored = true }
  if shape.type == 'vectorset' then
    local facts, list = {}, call('VINFO', name)
    for i = 1, #list, 2 do facts[type(list[i]) == 'table' and list[i].ok or list[i]] = list[i + 1] end
    local quantisation = facts['quant-type']
    local is_plain = (type(quantisation) == 'table' and quantisation.ok or quantisation) == 'f32'
      and (facts['hnsw-m'] or 16) == 16 and (facts['projection-input-dim'] or 0) == 0
    shape.dimension = is_plain and facts['vector-dim'] or -1
  end
  shapes[name] = shape
  return shape
end

-- Whether the name holds nothing once the writes so far are made.
local function is_empty(name, shape)
  if shape.type == 'none' then return true end
  local commands = ({
    hash = { 'HLEN', 'HEXISTS' },
    set = { 'SCARD', 'SISMEMBER' },
    zset = { 'ZCARD', 'ZSCORE' },
    vectorset = { 'VCARD', 'VISMEMBER' },
  })[shape.type]
  local deleted = 0
  for _, is_present in pairs(shape.parts) do
    if is_present then return false end
    deleted = deleted + 1
  end
  if deleted == 0 then return false end
  if not shape.is_stored or shape.type == 'string' then return true end
  local left = call(commands[1], name)
  if left > deleted then return false end
  for part in pairs(shape.parts) do
    if (call(commands[2], name, part) or 0) ~= 0 then left = left - 1 end
  end
  return left == 0
end

-- Compares the 8 bytes from `at` on, as numbers. Lua's `<` on strings would follow the server's locale.
local function is_less(ours, theirs, at)
  local high, low = struct.unpack('>II', ours, at)
  local their_high, their_low = struct.unpack('>II', theirs, at)
  return high < their_high or (high == their_high and low < their_low)
end

-- `Claim::over`. A claim is the key's hash (8 bytes), the log (8), the partition (4), the offset (8) and the time (8).
local function claim_over(claim, held, deletes)
  local key, OFFSET, TIME = claim:sub(1, 8), 21, 29
  if key ~= KEYLESS and (not held or held:sub(1, 8) == key) then return deletes and held or claim end
  if not held then return claim end
  if deletes and key ~= KEYLESS then return nil end
  local by_time = claim:sub(9, 20) ~= held:sub(9, 20)
    or (claim:sub(9, 16) == UNORDERED and claim:sub(TIME) ~= held:sub(TIME))
  if not is_less(claim, held, by_time and TIME or OFFSET) then return claim end
end

local known_commands = {}

-- Why this server or user cannot run the write's command, if so.
local function forbidden(write, name)
  local command = write[COMMAND]
  if not command or known_commands[command] then return nil end
  if write[TYPE] == 'vectorset' then
    local reply = pcall_redis('VCARD', name)
    if is_error(reply) and not reply.err:find('WRONGTYPE') then return 'unsupported', reply.err end
  end
  if not is_allowed(command, name, unpack(write, COMMAND + 1)) then return 'forbidden', command end
  -- Each channel has its own permission. Those of keys were checked before the script began.
  known_commands[command] = command ~= 'PUBLISH'
end

-- Adds the write to `accepted` unless it is left out, or returns why it cannot be made.
local function try_write(write, accepted)
  local role, wanted = write[ROLE], write[TYPE]
  local name = KEYS[write[NAME]] or write[NAME]
  local why, detail = forbidden(write, name)
  if why then return why, detail end
  if wanted == 'channel' then
    accepted.notices[#accepted.notices + 1] = write
    return nil
  end

  local shape, adds = shape_of(name), role == PUT or role == RENEW
  local fits = shape.type == wanted and (not adds or shape.dimension == write[DIMENSION])
  if not fits and not is_empty(name, shape) then
    if shape.type ~= wanted then return 'type', shape.type end
    return 'dimension', tostring(shape.dimension)
  end
  local claim = write[CLAIM]
  if claim then
    local target = claim[1]
    local held = claims[target] or call('HGET', KEYS[plan.claims], target)
    local kept = claim_over(claim[2], held, role == DELETE)
    if not kept then return nil end
    change(claims, target, kept)
    accepted.claims[#accepted.claims + 1] = { target, kept, claim[3], held }
  end
  if adds and not fits then
    shape, fits = { type = wanted, dimension = write[DIMENSION], parts = {} }, true
    change(shapes, name, shape)
  end
  if plan.may_change_types and fits and (adds or role == DELETE) then change(shape.parts, write[PART], adds) end
  if fits and write[COMMAND] then accepted[#accepted + 1] = write end
end

-- The writes to make, and the first refusal of each commit that has one. A refused commit leaves the model as it was.
local function try_writes(writes)
  local accepted, refusals, commit, is_refused = { notices = {}, claims = {} }, {}, nil, false
  for _, write in ipairs(writes) do
    if write[COMMIT] ~= commit then
      commit, is_refused = write[COMMIT], false
      if undo[1] then undo = {} end
    end
    local why, detail
    if not is_refused then why, detail = try_write(write, accepted) end
    if why and write[ROLE] == PUT then
      refusals[#refusals + 1], is_refused = { commit, write[NUMBER], why, detail }, true
      for i = #undo, 1, -1 do undo[i][1][undo[i][2]] = undo[i][3] end
    end
  end
  return accepted, refusals
end

-- Returns a refusal if Redis fails a required write after all, as Redis 6 does for a command or channel that the ACL
-- forbids. No state or position has moved by then, so the other commits can be sent again.
local function make_writes(writes)
  for _, write in ipairs(writes) do
    local reply = pcall_redis(write[COMMAND], KEYS[write[NAME]] or write[NAME], unpack(write, COMMAND + 1))
    if is_error(reply) and write[ROLE] == PUT then return { write[COMMIT], write[NUMBER], 'failed', reply.err } end
  end
end

local function keep_claims(list)
  for _, claim in ipairs(list) do
    local target, kept, until_ms, held = claim[1], claim[2], claim[3], claim[4]
    if kept ~= held then call('HSET', KEYS[plan.claims], target, kept) end
    if until_ms then
      call('ZADD', KEYS[plan.expiries], until_ms, 'c' .. target)
    elseif held then
      call('ZREM', KEYS[plan.expiries], 'c' .. target)
    end
  end
end

