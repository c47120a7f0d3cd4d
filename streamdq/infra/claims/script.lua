-- Implements every operation on one shard of a gate's claims. store.py documents the keys, and entries.py the entries.
local state_key, used_key, progress_key = KEYS[1], KEYS[2], KEYS[3]
local operation, spec, epoch, min_sequence = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local call, byte, sub, min, max = redis.call, string.byte, string.sub, math.min, math.max
local unpack = unpack or table.unpack

local CHUNK_SIZE = 250 -- entries; few enough that the hash buckets just read are still in the CPU cache when written
local LEASE_SECONDS = 15 -- a rebuild that makes no call for this long can be taken over by another worker
-- Only abandoned keys expire. The state key expires first, so that the loss of claims is always detected.
local STATE_TTL_SECONDS, CLAIMS_TTL_SECONDS, RENEWAL_SECONDS = 7 * 86400, 8 * 86400, 3600
local FAR_FUTURE_MS, MAX_HORIZON_MS = 2 ^ 43, 2 ^ 62
local BLOCKING, CLAIMING, LAST_OF_RECORD, REPEATED, COUNTED = 1, 2, 4, 8, 16
local OWNER_BYTES = 14

local now = tonumber(call('TIME')[1])
local stored_spec, stored_epoch, replication_id, sequence, lease, newest_ms =
  unpack(call('HMGET', state_key, 'spec', 'epoch', 'replication', 'sequence', 'lease', 'newest'))
sequence, newest_ms = tonumber(sequence) or 0, tonumber(newest_ms) -- no claim is later than `newest_ms`

local function has_flag(flags, flag) return flags % (2 * flag) >= flag end

local function read_uint(owner, from, to)
  local value = 0
  for index = from, to do value = value * 256 + byte(owner, index) end
  return value
end

local function get_generation_time(owner) return read_uint(owner, 1, 5) end

-- Compares partition and offset only, because a replayed record claims its id at two timestamps.
local function is_same_record(owner, claimant) return owner and sub(owner, 6) == sub(claimant, 6) end

local function is_in_clean_topic(owner) return byte(owner, 6) >= 128 end

local function is_conflict(owner, claimant, flags)
  if not owner or is_same_record(owner, claimant) then return false end
  -- A clean record replaces an owner in the source, which may have claimed the id while its true owner was lost.
  if is_in_clean_topic(claimant) then return is_in_clean_topic(owner) or not has_flag(flags, BLOCKING) end
  -- A redelivered invalid record is not a duplicate of the corrected copy that followed it in its partition.
  local is_later = sub(owner, 6, 8) == sub(claimant, 6, 8) and read_uint(owner, 9, 14) > read_uint(claimant, 9, 14)
  return has_flag(flags, CLAIMING) or not is_later
end

-- A generation is one window long, so an adjacent generation's owner is within the window if its time in the
-- generation is greater (previous generation) or smaller (next generation) than the claimant's.
local function find_conflict(owners, key, id, claimant, flags)
  local previous, current, following = owners[key - 1][id], owners[key][id], owners[key + 1][id]
  local time = get_generation_time(claimant)
  return is_conflict(current, claimant, flags) and current
    or is_conflict(previous, claimant, flags) and get_generation_time(previous) > time and previous
    or is_conflict(following, claimant, flags) and get_generation_time(following) < time and following
end

-- For `max_count`, an id has a list of owners in each generation: their concatenation, sorted by time and position.
-- Lua copies a string to change it, so a call holds each list as an array of blocks, and stores it once at the end.

local MAX_BLOCK_SIZE = 256 -- owners
local LAST_SOURCE_POSITION = '\127' .. string.rep('\255', 8) -- positions in the clean topic are greater
local EMPTY_LIST = {'', size = 0}
local lists, changed_lists, limits, windows_ms = {}, {}, {}, {} -- by key index; the first two also by id

-- Returns the block that has the owner at `index`, that owner's last byte in it, and the block's index.
local function locate_owner(list, index)
  local block_index, owner_end = 1, index * OWNER_BYTES
  while owner_end > #list[block_index] do block_index, owner_end = block_index + 1, owner_end - #list[block_index] end
  return list[block_index], owner_end, block_index
end

local function get_list_time(list, index)
  local block, owner_end = locate_owner(list, index)
  local a, b, c, d, e = byte(block, owner_end - 13, owner_end - 9)
  return (((a * 256 + b) * 256 + c) * 256 + d) * 256 + e
end

local function get_list_owner(list, index)
  local block, owner_end = locate_owner(list, index)
  return sub(block, owner_end - 13, owner_end)
end

-- Compares bytes, because the order of strings depends on the server's locale.
local function is_after(list, index, time, position)
  local owner_time = get_list_time(list, index)
  if owner_time ~= time or not position then return owner_time > time end
  local block, owner_end = locate_owner(list, index)
  for i = 1, 9 do
    local difference = byte(block, owner_end - 9 + i) - byte(position, i)
    if difference ~= 0 then return difference > 0 end
  end
  return false
end

-- Returns the number of owners up to `time` in the generation, and at that time up to `position` if it is given.
local function count_until(list, time, position)
  local low, high = 0, list.size
  if high == 0 or not is_after(list, high, time, position) then return high end
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if is_after(list, middle, time, position) then high = middle - 1 else low = middle end
  end
  return low
end

-- Inserts `owner` after `index`, or without one removes the owner at `index`.
local function splice_list(list, index, owner)
  local block, owner_end, block_index = locate_owner(list, index)
  block = sub(block, 1, owner and owner_end or owner_end - OWNER_BYTES) .. (owner or '') .. sub(block, owner_end + 1)
  list[block_index], list.size = block, list.size + (owner and 1 or -1)
  if list.is_spliced and #block > MAX_BLOCK_SIZE * OWNER_BYTES then -- most lists change only once in a call
    local split = math.floor(#block / OWNER_BYTES / 2) * OWNER_BYTES
    list[block_index] = sub(block, 1, split)
    table.insert(list, block_index + 1, sub(block, split + 1))
  end
  list.is_spliced = true
end

local function get_list(owners, key, id)
  local list, stored = lists[key][id], owners[key] and owners[key][id]
  if stored and not list then
    list = {stored, size = #stored / OWNER_BYTES, is_spliced = false}
    lists[key][id] = list
  end
  return list or EMPTY_LIST
end

local function open_count_key(key)
  local limit, window_ms = string.match(KEYS[key], '/(%d+):(%d+):%-?%d+$')
  limits[key], windows_ms[key], changed_lists[key] = tonumber(limit), tonumber(window_ms), {}
  for adjacent_key = key - 1, key + 1 do lists[adjacent_key] = lists[adjacent_key] or {} end
end

-- Returns an owner if a window that contains `time` already has `limit` of them.
local function find_full_window(previous, current, following, time, limit, window_ms)
  local previous_count, current_count = previous.size, current.size
  local total_count, end_time = previous_count + current_count + following.size, time
  while total_count >= limit and end_time < time + window_ms do
    local last = limit + (end_time < window_ms and count_until(previous, end_time)
      or previous_count + count_until(current, end_time - window_ms))
    if last > total_count then break end
    local list, index, start_time = following, last - previous_count - current_count, window_ms
    if last <= previous_count then
      list, index, start_time = previous, last, -window_ms
    elseif index <= 0 then
      list, index, start_time = current, last - previous_count, 0
    end
    local last_time = start_time + get_list_time(list, index)
    if last_time <= end_time then return get_list_owner(list, index) end
    end_time = last_time -- no window that ends earlier is full
  end
  return false
end

-- A clean record does not name its source position, so it replaces an owner with its time. A rebuild restores every
-- record of that time, and so replaces them all. Returns their number, and the index of the first.
local function find_replaced_owners(list, claimant, is_owned)
  if not is_in_clean_topic(claimant) or (is_owned and not lease) then return 0 end
  local time = get_generation_time(claimant)
  local earlier_count = count_until(list, time - 1)
  local count = count_until(list, time, LAST_SOURCE_POSITION) - earlier_count
  return lease and count or min(count, 1), earlier_count + 1
end

-- Returns a conflicting owner, whether the claimant is in the list, and the number of owners up to the claimant.
local function check_count(owners, key, id, claimant, flags)
  local previous, list, following = get_list(owners, key - 1, id), get_list(owners, key, id), get_list(owners, key + 1, id)
  if previous.size + list.size + following.size == 0 then return false, false, 0 end
  local time = get_generation_time(claimant)
  local index = count_until(list, time, sub(claimant, 6))
  local is_owned = index > 0 and get_list_owner(list, index) == claimant
  if is_in_clean_topic(claimant) and has_flag(flags, BLOCKING) then return false, is_owned, index end
  -- Every window of the claimant contains its own entry and those that it replaces, which do not count.
  local limit = limits[key] + (is_owned and 1 or 0) + find_replaced_owners(list, claimant, is_owned)
  return find_full_window(previous, list, following, time, limit, windows_ms[key]), is_owned, index
end

-- Inserts or removes the claimant. `is_owned` and `index` are from `check_count`.
local function update_count(key, id, claimant, is_claimed, is_owned, index)
  local list = lists[key][id] or {'', size = 0, is_spliced = false}
  local replaced_count, replaced_index = find_replaced_owners(list, claimant, is_owned)
  if is_claimed ~= is_owned then splice_list(list, index, is_claimed and claimant) end
  for _ = 1, replaced_count do splice_list(list, replaced_index) end
  -- The clean topic may exceed the limit. A window covers one end of a generation, so only the owners at each end matter.
  if list.size > 2 * limits[key] then splice_list(list, limits[key] + 1) end
  lists[key][id], changed_lists[key][id] = list, list
end

local exists, is_written = {}, {} -- by key index
local fetched_counts = {} -- by key index, the set of ids whose lists were requested

local function write_claims(key, ids_and_owners)
  if #ids_and_owners == 0 then return end
  call('HSET', KEYS[key], unpack(ids_and_owners))
  exists[key] = true
  if not is_written[key] then
    is_written[key] = true
    call('EXPIRE', KEYS[key], CLAIMS_TTL_SECONDS)
    call('ZADD', used_key, now, KEYS[key])
  end
end

local function write_changed_lists()
  for key, lists_by_id in pairs(changed_lists) do
    local arguments, count = {}, 0
    for id, list in pairs(lists_by_id) do
      arguments[count + 1], arguments[count + 2], count = id, #list == 1 and list[1] or table.concat(list), count + 2
      if count == 2 * CHUNK_SIZE then
        write_claims(key, arguments)
        arguments, count = {}, 0
      end
    end
    write_claims(key, arguments)
  end
end

-- Reads each id's owner in its generation and the two adjacent ones. Returns the owners by key index and id, and the
-- set of ids that have an owner.
local function fetch_owners(ids_by_key)
  local owners, has_owner = {}, {}
  for generation_key, ids in pairs(ids_by_key) do
    for key = generation_key - 1, generation_key + 1 do
      owners[key] = owners[key] or {}
      if exists[key] == nil then exists[key] = call('EXISTS', KEYS[key]) == 1 end
      local replies = exists[key] and #ids > 0 and call('HMGET', KEYS[key], unpack(ids)) or {}
      for i = 1, #replies do
        if replies[i] then owners[key][ids[i]], has_owner[ids[i]] = replies[i], true end
      end
    end
  end
  return owners, has_owner
end

-- Claims `count` entries after the first `skipped`, appending to `conflicts`. The chunk must end on a record boundary.
local function claim_chunk(entries, skipped, count, conflicts)
  local ids, keys, all_flags, ids_by_key, new_claims, released = {}, {}, {}, {}, {}, false
  local start = skipped * 34
  for i = 1, count do
    local entry_end = start + i * 34
    local a, b, c, flags = byte(entries, entry_end - 3, entry_end)
    local id, key = sub(entries, entry_end - 33, entry_end - 18), (a * 256 + b) * 256 + c
    local list = ids_by_key[key]
    if not list then
      list = {}
      ids_by_key[key], new_claims[key] = list, {}
    end
    ids[i], keys[i], all_flags[i] = id, key, flags
    if flags < COUNTED then
      list[#list + 1] = id
    else
      if not fetched_counts[key] then
        fetched_counts[key] = {}
        open_count_key(key)
      end
      if not fetched_counts[key][id] then list[#list + 1], fetched_counts[key][id] = id, true end
    end
  end
  local owners, has_owner = fetch_owners(ids_by_key)

  -- Decide one record at a time, in order, so that the outcome does not depend on batch boundaries.
  local first, blocked, has_conflict, already_owned, list_indices = 1, false, {}, {}, {}
  for i = 1, count do
    local flags = all_flags[i]
    if flags >= COUNTED or has_owner[ids[i]] then
      local claimant = sub(entries, start + i * 34 - 17, start + i * 34 - 4)
      local owner
      if flags >= COUNTED then
        owner, already_owned[i], list_indices[i] = check_count(owners, keys[i], ids[i], claimant, flags)
      else
        owner = find_conflict(owners, keys[i], ids[i], claimant, flags)
        already_owned[i] = is_same_record(owners[keys[i]][ids[i]], claimant)
      end
      if owner then
        conflicts[#conflicts + 1], conflicts[#conflicts + 2] = skipped + i - 1, owner
        has_conflict[i], blocked = true, blocked or (has_flag(flags, BLOCKING) and not is_in_clean_topic(claimant))
      end
    end
    if flags % 8 >= LAST_OF_RECORD then
      local accepted = flags % 4 >= CLAIMING and not blocked
      for j = first, i do
        local id, key = ids[j], keys[j]
        if all_flags[j] >= COUNTED then
          local is_claimed = accepted and not has_conflict[j]
          if is_claimed or already_owned[j] then
            local claimant = sub(entries, start + j * 34 - 17, start + j * 34 - 4)
            update_count(key, id, claimant, is_claimed, already_owned[j], list_indices[j])
            released = released or not accepted
          end
        elseif accepted and not has_conflict[j] and not already_owned[j] then
          local claimant, list = sub(entries, start + j * 34 - 17, start + j * 34 - 4), new_claims[key]
          local size = #list
          list[size + 1], list[size + 2] = id, claimant
          if all_flags[j] >= REPEATED then owners[key][id], has_owner[id] = claimant, true end
        elseif not accepted and already_owned[j] then -- release the claim of an earlier attempt at this record
          call('HDEL', KEYS[key], id)
          owners[key][id], released = nil, true
        end
      end
      first, blocked = i + 1, false
    end
  end

  for key, list in pairs(new_claims) do write_claims(key, list) end
  return released
end

local function get_horizon_ms(suffix)
  local horizons = call('HMGET', state_key, 'horizon', 'horizon:' .. suffix)
  return math.floor(max(tonumber(horizons[1]) or 0, tonumber(horizons[2]) or 0))
end

local function raise_horizon(field, horizon_ms)
  if horizon_ms > (tonumber(call('HMGET', state_key, field)[1]) or 0) then call('HSET', state_key, field, horizon_ms) end
end

local function clear_claims()
  for _, key in ipairs(call('ZRANGE', used_key, 0, -1)) do call('UNLINK', key) end
  call('DEL', state_key, used_key, progress_key)
end

local function take_lease(...)
  call('HDEL', state_key, 'probe') -- first, because at maxmemory Redis allows HSET only after a script has written
  call('HSET', state_key, 'spec', spec, 'epoch', epoch, 'lease', now + LEASE_SECONDS, ...)
  call('EXPIRE', state_key, STATE_TTL_SECONDS)
end

-- These run in any epoch.
local operations = {}

function operations.read(...)
  return {now, unpack(call('HMGET', state_key, ...))}
end

function operations.forget()
  return call('DEL', state_key)
end

-- Takes the lease in `epoch`, unless the epoch is no longer `expected_epoch`. Returns the checkpoint.
function operations.begin_rebuild(expected_epoch, ...)
  if stored_epoch and stored_epoch ~= expected_epoch and stored_epoch ~= epoch then return false end
  if stored_spec ~= spec then clear_claims() end
  take_lease(...)
  return call('HMGET', state_key, 'checkpoint')
end

-- Deletes generations that the slowest partition has passed or never will, unless they were written recently.
function operations.sweep(grace_seconds, partition_count, ...)
  if stored_spec ~= spec then return false end
  grace_seconds = tonumber(grace_seconds)
  if ... then redis.pcall('HSET', progress_key, ...) end -- must continue at maxmemory
  local partition_progress, progress = call('HVALS', progress_key), now
  for _, reported in ipairs(partition_progress) do progress = min(progress, tonumber(reported)) end
  local idle = call('ZRANGE', used_key, '-inf', now - grace_seconds - 1, 'BYSCORE', 'WITHSCORES')
  for i = 1, #idle, 2 do
    local window_ms, generation = string.match(idle[i], ':(%d+):(-?%d+)$')
    local window, end_ms = tonumber(window_ms) / 1000, (generation + 1.0) * window_ms
    local is_far = end_ms - window_ms >= FAR_FUTURE_MS
    local is_passed = #partition_progress >= tonumber(partition_count) and end_ms / 1000 + window + grace_seconds < progress
    local catching_up = progress < now - window - grace_seconds
    if (is_passed or is_far) and (catching_up or now - tonumber(idle[i + 1]) > grace_seconds + window) then
      call('UNLINK', idle[i])
      call('ZREM', used_key, idle[i])
      if is_far then -- the margin covers rounding
        raise_horizon('horizon:' .. window_ms .. ':far', min(end_ms * (1 + 2 ^ -50), MAX_HORIZON_MS))
      else
        raise_horizon('horizon:' .. window_ms, min(end_ms, (newest_ms or math.huge) + 1))
      end
    end
  end
  call('EXPIRE', progress_key, STATE_TTL_SECONDS)
  if now - (tonumber(call('HMGET', state_key, 'renewed')[1]) or 0) > RENEWAL_SECONDS then
    for _, key in ipairs(call('ZRANGE', used_key, 0, -1)) do call('EXPIRE', key, CLAIMS_TTL_SECONDS) end
    call('EXPIRE', used_key, CLAIMS_TTL_SECONDS)
    call('HSET', state_key, 'renewed', now)
  end
  return call('EXPIRE', state_key, STATE_TTL_SECONDS)
end

-- These run only in `epoch`.
local epoch_operations = {}

-- The variable arguments are pairs of a horizon field's suffix and the value that the caller assumed. If a horizon is later,
-- claims nothing. Returns the horizons, whether a claim was released, and the conflicts.
function epoch_operations.claim(entries, batch_newest_ms, ...)
  local assumed, horizons, has_moved = {...}, {}, false
  for i = 1, #assumed, 2 do
    horizons[#horizons + 1] = get_horizon_ms(assumed[i])
    has_moved = has_moved or horizons[#horizons] > tonumber(assumed[i + 1])
  end
  local processed, count, conflicts, released = 0, has_moved and 0 or math.floor(#entries / 34), {}, 0
  while processed < count do
    local last = min(processed + CHUNK_SIZE, count)
    while not has_flag(byte(entries, last * 34), LAST_OF_RECORD) do last = last + 1 end
    if claim_chunk(entries, processed, last - processed, conflicts) then released = 1 end
    processed = last
  end
  write_changed_lists()
  if next(is_written) then
    sequence = sequence + 1
    local is_newer = not newest_ms or tonumber(batch_newest_ms) > newest_ms
    call('HSET', state_key, 'sequence', sequence, unpack(is_newer and {'newest', batch_newest_ms} or {}))
    call('EXPIRE', used_key, CLAIMS_TTL_SECONDS)
  end
  return {horizons, released, conflicts}
end

function epoch_operations.renew_lease()
  return call('HSET', state_key, 'lease', now + LEASE_SECONDS)
end

function epoch_operations.clear()
  local kept = call('HMGET', state_key, 'server', 'replication', 'shards')
  clear_claims()
  take_lease('server', kept[1], 'replication', kept[2], 'shards', kept[3], 'sequence', sequence)
  return 1
end

function epoch_operations.raise_horizon(horizon_ms)
  raise_horizon('horizon', tonumber(horizon_ms))
  return 1
end

function epoch_operations.set_field(field, value)
  return call('HSET', state_key, field, value)
end

function epoch_operations.save_checkpoint(probe, checkpoint)
  return call('HMGET', state_key, 'probe')[1] == probe and call('HSET', state_key, 'checkpoint', checkpoint) or 0
end

function epoch_operations.end_rebuild(new_epoch)
  call('HDEL', state_key, 'lease')
  return call('HSET', state_key, 'epoch', new_epoch, 'built', now)
end

local result = false
if operations[operation] then
  result = operations[operation](unpack(ARGV, 5))
elseif stored_spec == spec and stored_epoch == epoch then
  if sequence >= min_sequence then
    result = epoch_operations[operation](unpack(ARGV, 5))
  else -- writes that the caller has seen are gone, so no worker may trust this shard
    replication_id = 'lost'
    redis.pcall('HSET', state_key, 'replication', replication_id)
  end
end
return {replication_id or '', sequence, result or nil}
