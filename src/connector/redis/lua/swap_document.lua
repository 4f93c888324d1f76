-- KEYS  the document's hash
-- ARGV  the expected version, the new version, the text
-- Returns the format and the version that it holds afterwards.
local format, version = unpack(redis.call('HMGET', KEYS[1], 'format', 'version'))
if (format and format ~= '1' and format ~= '2') or (version or '') ~= ARGV[1] then return { format, version } end
redis.call('HSET', KEYS[1], 'format', '2', 'version', ARGV[2], 'document', ARGV[3])
return { '2', ARGV[2] }
