-- Implements the operations on one shard of a reference index, except the sweep. store.py documents the keys.
local state_key, used_key, progress_key = KEYS[1], KEYS[2], KEYS[3]
local operation, spec = ARGV[1], ARGV[2]
local call, byte, sub, min = redis.call, string.byte, string.sub, math.min
local unpack = unpack or table.unpack

local CHUNK_SIZE = 250
local STATE_TTL_SECONDS, INDEX_TTL_SECONDS = 7 * 86400, 8 * 86400 -- as for claims; the state key expires first
local FIRST_GENERATION_KEY, NO_TIMES = 4, string.rep('\0', 16)

local is_current = call('HMGET', state_key, 'spec')[1] == spec

-- Returns the fields in the order of `_STATE_FIELDS` in store.py, and then those of each partition.
local function read_state(window_ms, partition_count)
  if not is_current then return {} end
  local state = call('HMGET', state_key, 'demand', 'horizon:' .. window_ms, 'horizon:' .. window_ms .. ':far')
  for partition = 0, partition_count - 1 do
    local fields = call('HMGET', state_key, 'position:' .. partition, 'since:' .. partition)
    state[4 + 2 * partition], state[5 + 2 * partition] = fields[1], fields[2]
  end
  return state
end

local function raise_demand(demand_ms)
  if tonumber(demand_ms) > (tonumber(call('HMGET', state_key, 'demand')[1]) or 0) then
    redis.pcall('HSET', state_key, 'demand', demand_ms) -- a lookup must continue at maxmemory
  end
end

-- Compares big-endian integers. The operator `<` would depend on the server's locale.
local function is_earlier(time, other_time)
  for index = 1, 8 do
    if byte(time, index) ~= byte(other_time, index) then return byte(time, index) < byte(other_time, index) end
  end
  return false
end

local function merge_times(times, other_times)
  local first, last, other_first, other_last = sub(times, 1, 8), sub(times, 9), sub(other_times, 1, 8), sub(other_times, 9)
  return (is_earlier(first, other_first) and first or other_first) .. (is_earlier(last, other_last) and other_last or last)
end

-- Each entry is a distinct digest and its times, 32 bytes in all.
local function add_entries(key, entries)
  for start = 0, #entries - 1, CHUNK_SIZE * 32 do
    local digests, fields = {}, {}
    for i = 1, min(CHUNK_SIZE, (#entries - start) / 32) do
      local entry_end = start + i * 32
      local digest = sub(entries, entry_end - 31, entry_end - 16)
      digests[i], fields[2 * i - 1], fields[2 * i] = digest, digest, sub(entries, entry_end - 15, entry_end)
    end
    local stored = call('HMGET', key, unpack(digests))
    for i = 1, #digests do
      if stored[i] then fields[2 * i] = merge_times(stored[i], fields[2 * i]) end
    end
    call('HSET', key, unpack(fields))
  end
  call('EXPIRE', key, INDEX_TTL_SECONDS)
  call('ZADD', used_key, call('TIME')[1], key)
  call('EXPIRE', used_key, INDEX_TTL_SECONDS)
end

local function find_times(key, digests)
  local chunks = {}
  for start = 0, #digests - 1, CHUNK_SIZE * 16 do
    local fields = {}
    for i = 1, min(CHUNK_SIZE, (#digests - start) / 16) do fields[i] = sub(digests, start + i * 16 - 15, start + i * 16) end
    local stored = call('HMGET', key, unpack(fields))
    for i = 1, #fields do stored[i] = stored[i] or NO_TIMES end
    chunks[#chunks + 1] = table.concat(stored)
  end
  return table.concat(chunks)
end

-- Each operation receives the arguments that follow those of `read_state`.
local operations = {}

-- The arguments are the demand, and then a partition, its position and its `since` for each partition to add.
function operations.add_partitions(arguments)
  if not is_current then
    for _, key in ipairs(call('ZRANGE', used_key, 0, -1)) do call('UNLINK', key) end
    call('DEL', state_key, used_key, progress_key)
    call('HSET', state_key, 'spec', spec)
    call('EXPIRE', state_key, STATE_TTL_SECONDS)
    is_current = true
  end
  raise_demand(arguments[1])
  for i = 2, #arguments, 3 do
    if not call('HMGET', state_key, 'position:' .. arguments[i])[1] then
      call('HSET', state_key, 'position:' .. arguments[i], arguments[i + 1], 'since:' .. arguments[i], arguments[i + 2])
    end
  end
end

-- The arguments are the entries of each generation key, and then a partition, its first offset and its new position.
function operations.append(arguments)
  if not is_current then return end
  for key = FIRST_GENERATION_KEY, #KEYS do add_entries(KEYS[key], arguments[key - FIRST_GENERATION_KEY + 1]) end
  for i = #KEYS - FIRST_GENERATION_KEY + 2, #arguments, 3 do
    local field, position = 'position:' .. arguments[i], arguments[i + 2]
    local offset = tonumber(string.match(call('HMGET', state_key, field)[1] or '', '^%d+'))
    if offset and offset >= tonumber(arguments[i + 1]) and offset < tonumber(string.match(position, '^%d+')) then
      call('HSET', state_key, field, position)
    end
  end
end

-- The arguments are the digests of each generation key, and then the demand. Returns the times of every digest.
function operations.lookup(arguments)
  if not is_current then return end
  local times = {}
  for key = FIRST_GENERATION_KEY, #KEYS do times[#times + 1] = find_times(KEYS[key], arguments[#times + 1]) end
  raise_demand(arguments[#times + 1])
  return table.concat(times)
end

if operation == 'forget' then return {'', 0, call('DEL', state_key)} end
local arguments = {}
for i = 7, #ARGV do arguments[i - 6] = ARGV[i] end
local times = operations[operation](arguments) or ''
return {'', 0, {times, read_state(ARGV[5], tonumber(ARGV[6]))}}
