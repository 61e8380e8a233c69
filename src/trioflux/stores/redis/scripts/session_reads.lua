-- Operations that read sessions, turns, messages and entries.

local MAX_PAGE_ITEMS = 512

-- Returns the record, the control, the last frame id and the id gaps.
function operations.get_session(id)
    local record, control, last_id, gaps, stored_epoch =
        unpack(call('HMGET', SESSION .. id, 'record', 'control', 'last_id', 'gaps', 'epoch'))
    if not record or (stored_epoch or INITIAL_EPOCH) == epoch then
        return record and {record, control or '', last_id, gaps}
    end
    local holder = call('HGET', RUNNING, id)
    if holder and get_remaining_lease_ms(holder) > 0 then
        -- The gap is provisional until that node's renewal shows whether writes were lost.
        local gap = format_integer(last_id + 1) .. '-' .. format_integer(last_id + MIN_GAP)
        return {record, control, last_id, (gaps or '') .. ' ' .. gap}
    end
    skip_ids(id, epoch)
    return operations.get_session(id)
end

-- Returns about `max_bytes` of sessions, and the rank to continue from if there may be more.
local function read_session_page(ranks, limit, max_bytes)
    local sessions, size = {}, 0
    for index, rank in ipairs(ranks) do
        local ok, session = pcall(operations.get_session, rank:match(' (.*)'))
        if ok and session then
            sessions[#sessions + 1], size = session, size + #session[1] + #session[2]
        end
        if size >= max_bytes or index == limit then
            return {sessions, rank}
        end
    end
    return {sessions, false}
end

function operations.list_sessions(owner, order, before, limit, max_bytes)
    local index_key = (order == 'updated' and BY_UPDATE or BY_CREATION) .. owner
    return read_session_page(call('ZREVRANGEBYLEX', index_key, '(' .. before, '-', 'LIMIT', 0, limit), limit, max_bytes)
end

function operations.scan_sessions(after, limit, max_bytes)
    return read_session_page(call('ZRANGEBYLEX', ALL_BY_UPDATE, '(' .. after, '+', 'LIMIT', 0, limit), limit, max_bytes)
end

function operations.list_orphaned_sessions()
    local ids, is_listed, is_live_peer = {}, {}, {[node] = false}
    for _, index_key in ipairs({RUNNING, QUEUED}) do
        local fields = call('HGETALL', index_key)
        for index = 1, #fields, 2 do
            local id, holder = fields[index], fields[index + 1]
            if is_live_peer[holder] == nil then
                is_live_peer[holder] = operations.is_alive(holder)
            end
            if not is_live_peer[holder] and not is_listed[id] then
                ids[#ids + 1], is_listed[id] = id, true
            end
        end
    end
    return ids
end

function operations.get_turn(id, turn_id)
    return call('HGET', TURNS .. id, turn_id)
end

function operations.find_turn_by_event_id(id, event_id)
    local turn_id = call('ZREVRANGEBYSCORE', STARTS .. id, event_id, '-inf', 'LIMIT', 0, 1)[1]
    return turn_id and operations.get_turn(id, turn_id)
end

function operations.list_messages(id, start, stop, max_bytes)
    if start >= stop then
        return {}
    end
    local start_offset, count = get_message_offset(id, start), 0
    for index, offset in ipairs(call('LRANGE', OFFSETS .. id, start, math.min(stop, start + MAX_PAGE_ITEMS) - 1)) do
        if index > 1 and offset - start_offset > max_bytes then
            break
        end
        count = index
    end
    return count > 0 and call('LRANGE', MESSAGES .. id, start, start + count - 1) or {}
end

function operations.get_entry(id, key)
    return call('HGET', ENTRIES .. id, key)
end

function operations.list_entries(id, after, max_bytes)
    local entries, size = {}, 0
    for index, key in ipairs(call('ZRANGEBYLEX', ENTRY_KEYS .. id, '(' .. after, '+', 'LIMIT', 0, MAX_PAGE_ITEMS)) do
        entries[index] = {key, operations.get_entry(id, key)}
        size = size + #entries[index][2]
        if size >= max_bytes then
            break
        end
    end
    return entries
end

