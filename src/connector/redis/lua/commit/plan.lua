-- The commit script is the files of this folder, joined. This first one reads the arguments: pairs of a name and a
-- MessagePack value, which commit/plan.rs describes. A list that is empty is left out.
local KEYS, call, pcall_redis, unpack, min = KEYS, redis.call, redis.pcall, unpack, math.min

-- `unpack` fails at about 8,000 values, and some services take under 4,000 arguments.
local CHUNK = 2000
local NONE = {}

local plan = cmsgpack.unpack(ARGV[1])
for i = 2, #ARGV, 2 do plan[ARGV[i]] = cmsgpack.unpack(ARGV[i + 1]) end

local function is_error(reply) return type(reply) == 'table' and reply.err ~= nil end

-- Redis 6 cannot tell before a command is run.
local is_allowed = redis.acl_check_cmd or function() return true end

-- Ends the script, which has written nothing yet, unless the user may run a command that the store itself needs.
local function need(command, ...)
  if not is_allowed(command, ...) then error({ err = 'NOPERM this user may not run ' .. command }) end
end

