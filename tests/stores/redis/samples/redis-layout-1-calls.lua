-- Runs a batch of the store's calls, and returns a result or an error for each.
-- docs/redis.md lists the keys. A change to them needs a new FORMAT_VERSION.

local node, lease_length = ARGV[1], tonumber(ARGV[2])
local LEASES, RUNNING, EXPIRIES = 'trioflux:leases', 'trioflux:running', 'trioflux:expiries'
local OWNER, SESSION, LOG = 'trioflux:owner:', 'trioflux:session:', 'trioflux:log:'
local TURNS, STARTS = 'trioflux:turns:', 'trioflux:starts:'
local MESSAGES, STOPS = 'trioflux:messages:', 'trioflux:stops:'
local call = redis.call

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function lease_left(holder)
    return (call('HGET', LEASES, holder) or 0) - now
end

-- A node that is late with its lease must learn what became of it before it does anything else.
if lease_left(node) < lease_length / 2 then
    return 0
end

-- An entry's id is that of its last frame.
local function add_chunk(id, first_id, last_id, data)
    call('XADD', LOG .. id, last_id .. '-0', first_id, data)
    call('HSET', SESSION .. id, 'last_id', last_id)
end

local function apply(id, change)
    local turn = change.turn
    call('HSET', SESSION .. id, 'version', change.version, 'record', change.record)
    if not change.expected then
        call('HSET', SESSION .. id, 'last_id', 0, 'owner', change.owner, 'rank', change.rank)
        call('ZADD', OWNER .. change.owner, 0, change.rank)
    end
    if change.running_on then
        call('HSET', RUNNING, id, change.running_on)
    else
        call('HDEL', RUNNING, id)
    end
    if turn then
        call('HSET', TURNS .. id, turn.id, turn.record)
        call('ZADD', STARTS .. id, turn.first_id, turn.id)
        if turn.expires_at then
            call('ZADD', EXPIRIES, turn.expires_at, id .. '\n' .. turn.id)
        end
    end
    if change.first_message == 0 then
        call('UNLINK', MESSAGES .. id)
    else
        call('LTRIM', MESSAGES .. id, 0, change.first_message - 1)
    end
    for _, message in ipairs(change.messages) do
        call('RPUSH', MESSAGES .. id, message)
    end
    if change.chunk then
        add_chunk(id, unpack(change.chunk))
    end
end

local function remove_frames(id, turn_id)
    local log, first = LOG .. id, call('ZSCORE', STARTS .. id, turn_id) or 0
    local following = call('ZRANGEBYSCORE', STARTS .. id, '(' .. first, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    local beyond = tonumber(following[2]) or (call('HGET', SESSION .. id, 'last_id') or 0) + 1
    if call('XRANGE', log, '-', first - 1 .. '-0', 'COUNT', 1)[1] then -- an earlier turn is kept
        for _, entry in ipairs(call('XRANGE', log, first, beyond - 1 .. '-0')) do
            call('XDEL', log, entry[1])
        end
    else
        call('XTRIM', log, 'MINID', beyond .. '-0')
        if call('XLEN', log) == 0 then
            call('DEL', log)
        end
    end
end

local calls = {}

function calls.append(id, version, first_id, last_id, data)
    local stored = call('HMGET', SESSION .. id, 'version', 'last_id')
    -- A gap means that Redis has lost frames which it had taken.
    if stored[1] ~= version or first_id > stored[2] + 1 then
        return 0
    end
    if last_id > tonumber(stored[2]) then
        add_chunk(id, first_id, last_id, data)
    end
    return 1
end

function calls.write(id, change)
    local stored = call('HMGET', SESSION .. id, 'version', 'last_id')
    if stored[1] ~= change.version then
        if stored[1] ~= (change.expected or false) or tonumber(stored[2] or 0) ~= change.expected_last_id then
            return 'REFUSED'
        end
        apply(id, change)
    end
    return change.turn and call('LPOS', STOPS .. id, change.turn.id) and 'STOPPED' or 'APPLIED'
end

function calls.load(id)
    local stored = call('HMGET', SESSION .. id, 'record', 'last_id')
    return stored[1] and stored
end

function calls.turn(id, turn_id)
    return call('HGET', TURNS .. id, turn_id)
end

function calls.turn_at(id, event_id)
    local turn_id = call('ZREVRANGEBYSCORE', STARTS .. id, event_id, '-inf', 'LIMIT', 0, 1)[1]
    return turn_id and calls.turn(id, turn_id)
end

-- Chunks come in all sizes, so each page is sized by the chunks before it.
function calls.read(id, after, last, max_bytes)
    local found, size, count = {}, 0, 1
    while size < max_bytes do
        local entries = call('XRANGE', LOG .. id, '(' .. after, last, 'COUNT', count)
        for _, entry in ipairs(entries) do
            if size < max_bytes then
                after, size = entry[1], size + #entry[2][2]
                found[#found + 1] = {tonumber(entry[2][1]), tonumber(after:sub(1, -3)), entry[2][2]}
            end
        end
        if #entries < count then
            break
        end
        count = math.min(4 * count, math.ceil((max_bytes - size) / (size / #found)))
    end
    return found
end

function calls.messages(id, start, stop)
    return start < stop and call('LRANGE', MESSAGES .. id, start, stop - 1) or {}
end

function calls.sessions(owner, limit, before)
    local found = call('ZREVRANGEBYLEX', OWNER .. owner, '(' .. before, '-', 'LIMIT', 0, limit)
    for i, rank in ipairs(found) do
        found[i] = calls.load(rank:match(' (.*)'))
    end
    return found
end

function calls.mark_stopped(id, turn_id, most)
    if call('EXISTS', SESSION .. id) == 1 and not call('LPOS', STOPS .. id, turn_id) then
        call('RPUSH', STOPS .. id, turn_id)
        call('LTRIM', STOPS .. id, -most, -1)
    end
end

function calls.delete(id)
    local stored = call('HMGET', SESSION .. id, 'owner', 'rank')
    if stored[1] then
        for _, turn_id in ipairs(call('HKEYS', TURNS .. id)) do
            call('ZREM', EXPIRIES, id .. '\n' .. turn_id)
        end
        call('ZREM', OWNER .. stored[1], stored[2])
        call('HDEL', RUNNING, id)
        call('UNLINK', SESSION .. id, LOG .. id, TURNS .. id, STARTS .. id, MESSAGES .. id, STOPS .. id)
    end
end

-- A node knows only its own slow readers. So among others it puts off the expiry of the turns
-- that it keeps, and leaves the rest for `grace` seconds, in which the others can do the same.
function calls.sweep(clock, keep, grace, most)
    local kept = {}
    grace = call('HLEN', LEASES) > 1 and grace or 0
    for _, turn in ipairs(keep) do
        kept[turn] = true
        if grace > 0 and tonumber(call('ZSCORE', EXPIRIES, turn) or clock) < clock then
            call('ZADD', EXPIRIES, clock, turn)
        end
    end
    local place = 0
    while true do
        local turn, expires_at = unpack(call('ZRANGE', EXPIRIES, place, place, 'WITHSCORES'))
        if not turn then
            return false
        end
        local due = expires_at + grace
        if due > clock or most == 0 then
            return string.format('%.17g', due)
        elseif kept[turn] then
            place = place + 1
        else
            call('ZREM', EXPIRIES, turn)
            remove_frames(turn:match('([^\n]*)\n(.*)'))
            most = most - 1
        end
    end
end

function calls.orphans()
    local running, found, elsewhere = call('HGETALL', RUNNING), {}, {[node] = false}
    for i = 1, #running, 2 do
        local holder = running[i + 1]
        if elsewhere[holder] == nil then
            elsewhere[holder] = lease_left(holder) > 0
        end
        if not elsewhere[holder] then
            found[#found + 1] = running[i]
        end
    end
    return found
end

function calls.is_alive(holder)
    return lease_left(holder) > 0
end

function calls.ping()
    call('SET', 'trioflux:pinged_at', now)
end

function calls.publish(channel, notice)
    call('PUBLISH', channel, notice)
end

function calls.leave()
    call('HDEL', LEASES, node)
end

local results = {}
for i, each in ipairs({cmsgpack.unpack(ARGV[3])}) do
    local ok, result = pcall(calls[each[1]], unpack(each, 2))
    if ok then
        results[i] = result or false
    else
        results[i] = {err = result.err or result}
    end
end
return results
