-- Operations that change a session. encoding.py builds `change`.

-- Returns the total size of the first `count` messages.
local function get_message_offset(id, count)
    return count ~= 0 and tonumber(call('LINDEX', OFFSETS .. id, count - 1)) or 0
end

-- Returns how many bytes `change` adds to the session's size in the quotas.
local function compute_growth(id, change)
    local growth, record = change.creates and change.record_bytes or 0, change.record
    if record then
        if record.turn and call('HEXISTS', TURNS .. id, record.turn.id) == 0 then
            growth = growth + change.record_bytes
        end
        growth = growth + get_message_offset(id, record.first_message) - (call('LINDEX', OFFSETS .. id, -1) or 0)
        for _, message in ipairs(record.messages) do
            growth = growth + #message
        end
    end
    for key, value in pairs(change.entries) do
        growth = growth + #(value or '') - call('HSTRLEN', ENTRIES .. id, key)
    end
    return growth
end

local function set_node(index_key, id, holder)
    if holder then
        call('HSET', index_key, id, holder)
    else
        call('HDEL', index_key, id)
    end
end

local function write_messages(id, first_message, messages)
    if first_message == 0 then
        call('UNLINK', MESSAGES .. id, OFFSETS .. id)
    else
        call('LTRIM', MESSAGES .. id, 0, first_message - 1)
        call('LTRIM', OFFSETS .. id, 0, first_message - 1)
    end
    local offset = get_message_offset(id, first_message)
    for _, message in ipairs(messages) do
        offset = offset + #message
        call('RPUSH', MESSAGES .. id, message)
        call('RPUSH', OFFSETS .. id, format_integer(offset))
    end
end

local function write_record(id, owner, record)
    call('HSET', SESSION .. id, 'version', record.version, 'record', record.json)
    set_update_rank(id, owner, record.update_rank)
    set_node(RUNNING, id, record.running_node)
    local turn = record.turn
    if turn then
        call('HSET', TURNS .. id, turn.id, turn.json)
        call('ZADD', STARTS .. id, turn.first_id, turn.id)
        if turn.expires_at then
            call('ZADD', EXPIRIES, turn.expires_at, id .. '\n' .. turn.id)
        end
    end
    write_messages(id, record.first_message, record.messages)
    if record.chunk then
        add_chunk(id, unpack(record.chunk))
    end
end

local function write_entries(id, entries)
    for key, value in pairs(entries) do
        if value then
            call('HSET', ENTRIES .. id, key, value)
            call('ZADD', ENTRY_KEYS .. id, 0, key)
        else
            call('HDEL', ENTRIES .. id, key)
            call('ZREM', ENTRY_KEYS .. id, key)
        end
    end
end

local function apply_change(id, change, size)
    -- The first write must be one that Redis refuses at maxmemory, or the others would be accepted.
    call('HSET', SESSION .. id, 'bytes', format_integer(size))
    has_written = true
    if change.creates then
        call('HSET', SESSION .. id, 'last_id', 0, 'owner', change.owner, 'rank', change.rank, 'epoch', epoch)
        call('ZADD', BY_CREATION .. change.owner, 0, change.rank)
    end
    if change.record then
        write_record(id, change.owner, change.record)
    end
    if change.control then
        call('HSET', SESSION .. id, 'control_version', change.control.version, 'control', change.control.json)
        set_node(QUEUED, id, change.control.queue_node)
    end
    write_entries(id, change.entries)
    for _, file_id in ipairs(change.file_ids) do
        add_file_reference(file_id, id)
    end
end

function operations.write(id, change)
    local record, control = change.record, change.control
    local version, control_version, last_id, old_size, stored_epoch =
        unpack(call('HMGET', SESSION .. id, 'version', 'control_version', 'last_id', 'bytes', 'epoch'))
    if record and version == record.version or not record and control_version == control.version then
        return 'APPLIED'
    elseif record and version and (stored_epoch or INITIAL_EPOCH) ~= epoch then
        skip_ids(id, epoch)
        return 'REFUSED'
    elseif record and (version ~= (record.expected_version or false) or tonumber(last_id or 0) ~= record.expected_last_id) then
        return 'REFUSED'
    elseif control and control_version ~= (control.expected_version or false) then
        return 'REFUSED'
    end
    local growth = compute_growth(id, change)
    local size = (old_size or 0) + growth
    if change.max_session_bytes and size > change.max_session_bytes then
        return 'SESSION_QUOTA'
    elseif exceeds_user_quota(change.owner, growth, change.max_user_bytes) then
        return 'USER_QUOTA'
    end
    apply_change(id, change, size)
    add_user_bytes(change.owner, growth)
    return 'APPLIED'
end

function operations.delete_session(id)
    local owner, rank, size = unpack(call('HMGET', SESSION .. id, 'owner', 'rank', 'bytes'))
    if owner then
        for _, turn_id in ipairs(call('HKEYS', TURNS .. id)) do
            call('ZREM', EXPIRIES, id .. '\n' .. turn_id)
        end
        call('ZREM', BY_CREATION .. owner, rank)
        set_update_rank(id, owner, nil)
        call('HDEL', RUNNING, id)
        call('HDEL', QUEUED, id)
        for _, prefix in ipairs({SESSION, LOG, TURNS, STARTS, MESSAGES, OFFSETS, ENTRIES, ENTRY_KEYS}) do
            call('UNLINK', prefix .. id)
        end
        add_user_bytes(owner, -(size or 0))
        delete_file_references(id)
    end
end

