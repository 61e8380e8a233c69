-- Operations on a session's frames. A stream entry is a chunk, and its id is that of its last frame.

local MAX_RANGE_ENTRIES = 64

local function add_chunk(id, first_id, last_id, data)
    last_id = format_integer(last_id)
    call('XADD', LOG .. id, last_id .. '-0', format_integer(first_id), data)
    call('HSET', SESSION .. id, 'last_id', last_id)
    has_written = true
end

local function delete_frames(id, turn_id)
    local log, first_id = LOG .. id, call('ZSCORE', STARTS .. id, turn_id) or 0
    local next_turn = call('ZRANGEBYSCORE', STARTS .. id, '(' .. first_id, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    local stop_id = tonumber(next_turn[2]) or (call('HGET', SESSION .. id, 'last_id') or 0) + 1
    local has_earlier_frames = call('XRANGE', log, '-', format_integer(first_id - 1) .. '-0', 'COUNT', 1)[1]
    if has_earlier_frames then
        for _, entry in ipairs(call('XRANGE', log, format_integer(first_id), format_integer(stop_id - 1) .. '-0')) do
            call('XDEL', log, entry[1])
        end
    else
        call('XTRIM', log, 'MINID', format_integer(stop_id) .. '-0')
        if call('XLEN', log) == 0 then
            call('DEL', log)
        end
    end
end

function operations.append(id, version, first_id, last_id, data)
    local stored = call('HMGET', SESSION .. id, 'version', 'last_id', 'gap_end')
    -- Frames that do not follow the last one, or whose ids were skipped, mean that Redis lost writes.
    if stored[1] ~= version or first_id > stored[2] + 1 or first_id <= tonumber(stored[3] or 0) then
        return 0
    end
    if last_id > tonumber(stored[2]) then
        add_chunk(id, first_id, last_id, data)
    end
    return 1
end

-- Each XRANGE's count is estimated from the sizes of the previous chunks. A page ends at an id gap.
function operations.read_chunks(id, after, last, max_bytes)
    local chunks, size, count = {}, 0, 1
    while size < max_bytes do
        local entries = call('XRANGE', LOG .. id, '(' .. after, last, 'COUNT', count)
        for _, entry in ipairs(entries) do
            local first_id = tonumber(entry[2][1])
            if size >= max_bytes or (#chunks > 0 and first_id - chunks[#chunks][2] > MIN_GAP) then
                return chunks
            end
            after, size = entry[1], size + #entry[2][2]
            chunks[#chunks + 1] = {first_id, tonumber(after:sub(1, -3)), entry[2][2]}
        end
        if #entries < count then
            break
        end
        count = math.min(4 * count, MAX_RANGE_ENTRIES, math.ceil((max_bytes - size) / (size / #chunks)))
    end
    return chunks
end

-- A node knows only its own readers. With several nodes, it postpones the expiry of the turns in
-- `keep`, and deletes other turns `grace_seconds` late, so that every node can postpone its own.
function operations.delete_expired_frames(now, keep, grace_seconds, max_count)
    local is_kept = {}
    grace_seconds = call('HLEN', LEASES) > 1 and grace_seconds or 0
    for _, turn in ipairs(keep) do
        is_kept[turn] = true
        if grace_seconds > 0 and tonumber(call('ZSCORE', EXPIRIES, turn) or now) < now then
            call('ZADD', EXPIRIES, now, turn)
        end
    end
    local index = 0
    while true do
        local turn, expires_at = unpack(call('ZRANGE', EXPIRIES, index, index, 'WITHSCORES'))
        if not turn then
            return false
        end
        local due_at = expires_at + grace_seconds
        if due_at > now or max_count == 0 then
            return string.format('%.17g', due_at)
        elseif is_kept[turn] then
            index = index + 1
        else
            call('ZREM', EXPIRIES, turn)
            delete_frames(turn:match('([^\n]*)\n(.*)'))
            max_count = max_count - 1
        end
    end
end

