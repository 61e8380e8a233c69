-- Operations on files. A file is in FILE_EXPIRIES only while no session refers to it.

local function add_file_reference(file_id, session_id)
    if call('EXISTS', FILE .. file_id) == 1 then
        call('SADD', FILE_SESSIONS .. file_id, session_id)
        call('SADD', SESSION_FILES .. session_id, file_id)
        call('ZREM', FILE_EXPIRIES, file_id)
    end
end

local function delete_file_references(session_id)
    for _, file_id in ipairs(call('SMEMBERS', SESSION_FILES .. session_id)) do
        local references = FILE_SESSIONS .. file_id
        if call('SREM', references, session_id) == 1 and call('EXISTS', references) == 0 then
            operations.delete_file(file_id)
        end
    end
    call('UNLINK', SESSION_FILES .. session_id)
end

function operations.write_file(id, file)
    local old_size = call('HGET', FILE .. id, 'bytes')
    local growth = old_size and 0 or file.record_bytes
    if file.part then
        growth = growth + #file.part - call('HSTRLEN', FILE .. id, file.part_index)
    end
    if growth > 0 and exceeds_user_quota(file.owner, growth, file.max_user_bytes) then
        return 'USER_QUOTA'
    end
    local size = format_integer((old_size or 0) + growth)
    call('HSET', FILE .. id, 'record', file.record, 'owner', file.owner, 'bytes', size)
    if file.part then
        call('HSET', FILE .. id, file.part_index, file.part)
    end
    call('ZADD', OWNER_FILES .. file.owner, 0, id)
    if call('EXISTS', FILE_SESSIONS .. id) == 0 then
        call('ZADD', FILE_EXPIRIES, file.expires_at, id)
    end
    add_user_bytes(file.owner, growth)
    return 'APPLIED'
end

function operations.get_file(id)
    return call('HGET', FILE .. id, 'record')
end

function operations.read_file_part(id, index)
    return call('HGET', FILE .. id, index)
end

function operations.list_files(owner, limit, after)
    local records = {}
    for _, id in ipairs(call('ZRANGEBYLEX', OWNER_FILES .. owner, '(' .. after, '+', 'LIMIT', 0, limit)) do
        records[#records + 1] = operations.get_file(id) or nil
    end
    return records
end

function operations.delete_file(id)
    local owner, size = unpack(call('HMGET', FILE .. id, 'owner', 'bytes'))
    call('ZREM', FILE_EXPIRIES, id)
    if owner then
        call('UNLINK', FILE .. id, FILE_SESSIONS .. id)
        call('ZREM', OWNER_FILES .. owner, id)
        add_user_bytes(owner, -size)
    end
end

function operations.delete_expired_files(now, max_count)
    for _, id in ipairs(call('ZRANGEBYSCORE', FILE_EXPIRIES, '-inf', now, 'LIMIT', 0, max_count)) do
        operations.delete_file(id)
    end
    return call('ZRANGE', FILE_EXPIRIES, 0, 0, 'WITHSCORES')[2]
end

