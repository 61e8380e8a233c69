-- The steps of the migration from layout 1. ARGV holds a step's name and then its arguments.

local LAYOUT, MIGRATING = '2', '1 to 2'
local LAYOUT_1_STOPS = 'trioflux:stops:'
local PAGE_ITEMS = 256
local steps = {}

-- Returns the layout, and while it is still 1, when the last lease of a 0.1.0 node ends and the time.
function steps.begin()
    local format = call('GET', FORMAT)
    if format and format ~= '1' then
        return {format}
    end
    local expires_at = 0
    if call('TYPE', LAYOUT_1_LEASES).ok == 'hash' then
        for _, lease_end in ipairs(call('HVALS', LAYOUT_1_LEASES)) do
            expires_at = math.max(expires_at, tonumber(lease_end))
        end
    end
    if expires_at > now_ms then
        return {'1', expires_at, now_ms}
    end
    fence_layout_1_nodes()
    call('SET', FORMAT, format and MIGRATING or LAYOUT)
    return {call('GET', FORMAT)}
end

-- Returns how many of a session's messages and turns are converted, or nil if it needs no more steps.
local function get_progress(id)
    local record, size, turn_count = unpack(call('HMGET', SESSION .. id, 'record', 'bytes', 'migrated_turns'))
    if call('GET', FORMAT) == MIGRATING and record and not size then
        return call('LLEN', OFFSETS .. id), tonumber(turn_count or 0)
    end
end

-- Returns the progress, about `max_bytes` of messages and turns, and with the last page the record
-- and the ids of the turns that were stopped before they were sent.
function steps.read(id, max_bytes)
    local message_count, turn_count = get_progress(id)
    if not message_count then
        return false
    end
    local messages, turns, size, record = {}, {}, 0, false
    while not record and size < tonumber(max_bytes) and #messages + #turns < PAGE_ITEMS do
        local message = call('LINDEX', MESSAGES .. id, message_count + #messages)
        local index = turn_count + #turns
        local turn_id = not message and call('ZRANGE', STARTS .. id, index, index)[1]
        if message then
            messages[#messages + 1], size = message, size + #message
        elseif turn_id then
            turns[#turns + 1] = call('HGET', TURNS .. id, turn_id) or ''
            size = size + #turns[#turns]
        else
            record = call('HGET', SESSION .. id, 'record')
        end
    end
    return {message_count, turn_count, messages, turns, record, record and call('LRANGE', LAYOUT_1_STOPS .. id, 0, -1)}
end

-- Saves a converted page, unless another node has. The varargs are its messages, then its turns.
-- `record` is empty until the last page, and `control` is empty if the record is damaged.
function steps.write(id, first_message, first_turn, page_message_count, record_bytes, record, control, update_rank, ...)
    local message_count, turn_count = get_progress(id)
    if message_count ~= tonumber(first_message) or turn_count ~= tonumber(first_turn) then
        return 0
    end
    local size = tonumber(call('LINDEX', OFFSETS .. id, -1) or 0)
    for i, item in ipairs({...}) do
        if i <= tonumber(page_message_count) then
            size = size + #item
            call('LSET', MESSAGES .. id, message_count + i - 1, item)
            call('RPUSH', OFFSETS .. id, format_integer(size))
        else
            call('HSET', TURNS .. id, call('ZRANGE', STARTS .. id, turn_count, turn_count)[1], item)
            turn_count = turn_count + 1
        end
    end
    if record == '' then
        call('HSET', SESSION .. id, 'migrated_turns', turn_count)
        return 0
    end
    size = size + (turn_count + 1) * record_bytes
    call('HSET', SESSION .. id, 'record', record, 'bytes', format_integer(size))
    call('HDEL', SESSION .. id, 'migrated_turns')
    call('DEL', LAYOUT_1_STOPS .. id)
    local owner, version = unpack(call('HMGET', SESSION .. id, 'owner', 'version'))
    if control ~= '' then
        call('HSET', SESSION .. id, 'control', control, 'control_version', version)
        set_update_rank(id, owner, update_rank)
    end
    add_user_bytes(owner or '', size)
    return 1
end

function steps.finish()
    if call('GET', FORMAT) == MIGRATING then
        call('SET', FORMAT, LAYOUT)
    end
end

return steps[ARGV[1]](unpack(ARGV, 2))
