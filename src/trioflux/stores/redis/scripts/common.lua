-- The prefix of every script. docs/redis.md lists the keys; changing them needs a new layout version.

local FORMAT, SERVER, LEASES = 'trioflux:format', 'trioflux:server', 'trioflux:node_leases'
local RUNNING, QUEUED, EXPIRIES = 'trioflux:running', 'trioflux:queued', 'trioflux:expiries'
local BY_CREATION, BY_UPDATE, ALL_BY_UPDATE = 'trioflux:owner:', 'trioflux:updated:', 'trioflux:updated'
local USER_BYTES = 'trioflux:user_bytes'
local SESSION, LOG = 'trioflux:session:', 'trioflux:log:'
local TURNS, STARTS = 'trioflux:turns:', 'trioflux:starts:'
local MESSAGES, OFFSETS = 'trioflux:messages:', 'trioflux:offsets:'
local ENTRIES, ENTRY_KEYS = 'trioflux:entries:', 'trioflux:entry_keys:'
local FILE, OWNER_FILES, FILE_EXPIRIES = 'trioflux:file:', 'trioflux:owner_files:', 'trioflux:file_expiries'
local FILE_SESSIONS, SESSION_FILES = 'trioflux:file_sessions:', 'trioflux:session_files:'
local LAYOUT_1_LEASES = 'trioflux:leases'
local INITIAL_EPOCH, MIN_GAP = '0', 1000000
local call = redis.call

local time = call('TIME')
local now_ms, now_microseconds = time[1] * 1000 + math.floor(time[2] / 1000), time[1] * 1000000 + time[2]

-- Lua's own conversion uses an exponent for large numbers.
local function format_integer(number)
    return string.format('%.0f', number)
end

-- Both scripts of release 0.1.0 read this key as a hash before they write, so a string fails them.
local function fence_layout_1_nodes()
    call('SET', LAYOUT_1_LEASES, 'not used after layout 1')
end

local function add_user_bytes(owner, growth)
    if growth ~= 0 and call('HINCRBY', USER_BYTES, owner, format_integer(growth)) <= 0 then
        call('HDEL', USER_BYTES, owner)
    end
end

-- Moves a session to `rank` in both indexes by update time. A `rank` of nil removes it.
local function set_update_rank(id, owner, rank)
    local old_rank = call('HGET', SESSION .. id, 'update_rank')
    if old_rank == rank then
        return
    end
    if old_rank then
        call('ZREM', BY_UPDATE .. owner, old_rank)
        call('ZREM', ALL_BY_UPDATE, old_rank)
    end
    if rank then
        call('HSET', SESSION .. id, 'update_rank', rank)
        call('ZADD', BY_UPDATE .. owner, 0, rank)
        call('ZADD', ALL_BY_UPDATE, 0, rank)
    end
end

-- Moves a session that may have lost frames into `epoch`, past every id that it can have issued.
-- The new id comes from the clock, so it is unused even if an earlier skip was lost as well.
local function skip_ids(id, epoch)
    local last_id, gaps, gap_end = unpack(call('HMGET', SESSION .. id, 'last_id', 'gaps', 'gap_end'))
    local new_id = format_integer(math.max(now_microseconds, last_id + MIN_GAP))
    if gap_end == last_id then
        gaps = gaps:gsub('%d+$', new_id)
    else
        gaps = (gaps and gaps .. ' ' or '') .. format_integer(last_id + 1) .. '-' .. new_id
    end
    call('HDEL', SESSION .. id, 'epoch') -- at maxmemory, a script may write only after a deletion
    call('HSET', SESSION .. id, 'epoch', epoch, 'last_id', new_id, 'gaps', gaps, 'gap_end', new_id)
end

