"""Every write is one of these Lua scripts, so it is atomic. Each is safe to repeat.

The first two keys are `owner` and `sizes`, and the first argument is the connection's name.
"""

NOT_OWNER, DAMAGED = "KERNELGEN_NOT_OWNER", "KERNELGEN_DAMAGED"

_PARTS = f"""
local sizes = KEYS[2]
local function check_owner()
  if redis.call('GET', KEYS[1]) ~= ARGV[1] then error('{NOT_OWNER}') end
end
-- A full server refuses a script only if its first write could take memory.
local function even_if_full() redis.call('HDEL', sizes, '') end
local function is_whole(key)
  local size = redis.call('HGET', sizes, key)
  return not size or tonumber(size) == redis.call('HLEN', key)
end
local function call_with(command, key, arguments)
  if #arguments > 0 then return redis.call(command, key, unpack(arguments)) end
end
"""

# `changes` has ids and their records by turns, from `first` to `last`. An empty record erases.
_CHANGE = f"""
local function change(rows, log, changes, first, last)
  if not (is_whole(rows) and is_whole(log)) then error('{DAMAGED}') end
  local unlogged, entries, written, erased = {{}}, {{}}, {{}}, {{}}
  for i = first, last, 2 do
    local id, record = changes[i], changes[i + 1]
    if redis.call('HEXISTS', log, id) == 0 then unlogged[#unlogged + 1] = id end
    if record == '' then erased[#erased + 1] = id
    else local n = #written; written[n + 1], written[n + 2] = id, record end
  end
  local earlier = call_with('HMGET', rows, unlogged)
  for i, id in ipairs(unlogged) do entries[2 * i - 1], entries[2 * i] = id, earlier[i] or '' end
  call_with('HSET', log, entries)
  call_with('HSET', rows, written)
  call_with('HDEL', rows, erased)
  redis.call('HSET', sizes, rows, redis.call('HLEN', rows), log, redis.call('HLEN', log))
end
"""

# Arguments: the owner that is expected, or the empty string.
TAKE = f"""{_PARTS}
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[2] then return 0 end
even_if_full()
redis.call('SET', KEYS[1], ARGV[1])
return 1
"""

RELEASE = f"""{_PARTS}
check_owner()
redis.call('DEL', KEYS[1])
"""

# For each of some buckets: its rows and newest log as keys; a count, ids and records as arguments.
# Erasing only moves records to the log, and it is the first step in making room.
WRITE = f"""{_PARTS}{_CHANGE}
check_owner()
if ARGV[4] == '' then even_if_full() end
local at = 2
for i = 3, #KEYS, 2 do
  local last = at + 2 * tonumber(ARGV[at])
  change(KEYS[i], KEYS[i + 1], ARGV, at + 1, last)
  at = last + 1
end
"""

# Keys: rows, the newest log, the log to play back. Arguments: a cursor, and whether it is urgent.
PLAY_BACK = f"""{_PARTS}{_CHANGE}
check_owner()
if not is_whole(KEYS[5]) then error('{DAMAGED}') end
if ARGV[3] == 'True' then even_if_full() end
local page = redis.call('HSCAN', KEYS[5], ARGV[2], 'COUNT', 1024)
-- A hash in its compact form comes in one page, however long the server lets that be.
for first = 1, #page[2], 2048 do
  change(KEYS[3], KEYS[4], page[2], first, math.min(first + 2047, #page[2]))
end
return {{page[1], ''}}
"""

# Keys: a log, and the one before it. Arguments: a cursor.
# Damage spoils only the commits that need these logs, so it is passed on and not raised.
MERGE = f"""{_PARTS}
check_owner()
even_if_full()
local newer, older = KEYS[3], KEYS[4]
local were_whole = is_whole(newer) and is_whole(older)
local page = redis.call('HSCAN', newer, ARGV[2], 'COUNT', 1024)
for i = 1, #page[2], 2 do
  redis.call('HSETNX', older, page[2][i], page[2][i + 1])
  redis.call('HDEL', newer, page[2][i])
end
local size = were_whole and redis.call('HLEN', older) or -1
redis.call('HSET', sizes, newer, redis.call('HLEN', newer), older, size)
return {{page[1], ''}}
"""

# Keys: rows. Arguments: a cursor.
LIST_IDS = f"""{_PARTS}
check_owner()
if not is_whole(KEYS[3]) then error('{DAMAGED}') end
local page, ids = redis.call('HSCAN', KEYS[3], ARGV[2], 'COUNT', 4096), {{}}
for i = 1, #page[2], 2 do ids[#ids + 1] = page[2][i] end
return {{page[1], table.concat(ids)}}
"""

# Keys: those to set, then those to delete. Arguments: the values.
SAVE = f"""{_PARTS}
check_owner()
even_if_full()
for i = 3, #KEYS do
  if ARGV[i - 1] then redis.call('SET', KEYS[i], ARGV[i - 1])
  else redis.call('UNLINK', KEYS[i]); redis.call('HDEL', sizes, KEYS[i]) end
end
"""
