-- Renews a node's lease, ends expired leases, and detects that Redis may have lost writes.
-- Leases run on Redis's clock, so the nodes' clocks need not agree.

local node, lease_ms, caller_was_running, format = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1', ARGV[4]
local syncs_always = ARGV[5] == '1'
-- What the node last saw. The strings are empty at its first renewal.
local seen_instance, seen_epoch, seen_write_count = ARGV[6], ARGV[7], tonumber(ARGV[8])
local RENEWED_AT = 'trioflux:heard_at'

-- Returns the leases that had not expired, each as its node and the milliseconds left.
local function renew_lease()
    -- If no lease was renewed for more than `lease_ms / 2` while the caller was running, Redis was
    -- unavailable or its clock changed. Every lease is extended by that interval.
    local outage_ms = now_ms - (call('GET', RENEWED_AT) or now_ms)
    local extension_ms = caller_was_running and (outage_ms > lease_ms / 2 or outage_ms < 0) and outage_ms or 0
    local leases, live_leases = call('HGETALL', LEASES), {}
    -- At maxmemory, a script may write only after a deletion.
    call('DEL', LEASES)
    for i = 1, #leases, 2 do
        local expires_at = leases[i + 1] + extension_ms
        if expires_at > now_ms then
            call('HSET', LEASES, leases[i], expires_at)
            live_leases[#live_leases + 1] = {leases[i], expires_at - now_ms}
        end
    end
    call('HSET', LEASES, node, now_ms + lease_ms)
    call('SET', RENEWED_AT, now_ms)
    return live_leases
end

local function start_epoch()
    call('HSET', SERVER, 'epoch', format_integer(now_microseconds))
end

-- An instance is one run of one primary. A new instance starts an epoch, unless the previous one
-- synced every write and had no replica that could have replaced it.
local function record_instance()
    local info = call('INFO', 'server') .. call('INFO', 'replication')
    local function get_field(name)
        return info:match('\n' .. name .. ':([^\r]*)') or ''
    end
    local former_primary = get_field('master_replid2')
    local instance = get_field('run_id') .. former_primary
    local previous, was_lossless, write_count =
        unpack(call('HMGET', SERVER, 'instance', 'is_lossless', 'write_count'))
    local is_lossless = syncs_always and get_field('repl_backlog_active') == '0'
    if instance ~= previous then
        call('HSET', SERVER, 'instance', instance, 'previous_instance', previous or '')
        call('HSET', SERVER, 'recovered_count', write_count or 0, 'write_count', write_count or 0)
        if previous and (not was_lossless or former_primary:find('[^0]')) then
            start_epoch()
        end
        call('HSETNX', SERVER, 'epoch', INITIAL_EPOCH)
    end
    if not is_lossless then
        call('HDEL', SERVER, 'is_lossless')
    elseif instance ~= previous then
        call('HSET', SERVER, 'is_lossless', 1)
    end
    return instance
end

-- Redis loses only a suffix of its writes, so one count shows whether all that a node saw remain.
local function has_seen_writes(instance)
    local epoch, previous, recovered_count, write_count =
        unpack(call('HMGET', SERVER, 'epoch', 'previous_instance', 'recovered_count', 'write_count'))
    if seen_instance == previous then
        return seen_write_count <= tonumber(recovered_count)
    end
    return (seen_instance == instance or seen_epoch == epoch) and seen_write_count <= tonumber(write_count)
end

-- Only its node writes to a running turn, so the turn is complete if that node lost nothing.
local function move_running_sessions(epoch, is_intact)
    local running = call('HGETALL', RUNNING)
    for i = 1, #running, 2 do
        if running[i + 1] == node then
            pcall(function() -- a damaged session must not fail the renewal
                local stored_epoch = call('HGET', SESSION .. running[i], 'epoch') or INITIAL_EPOCH
                if is_intact and stored_epoch == seen_epoch then
                    call('HSET', SESSION .. running[i], 'epoch', epoch)
                elseif stored_epoch ~= epoch then
                    skip_ids(running[i], epoch)
                end
            end)
        end
    end
end

local stored_format = call('GET', FORMAT)
if stored_format and stored_format ~= format then
    return redis.error_reply('its layout changed to ' .. stored_format)
end
local live_leases = renew_lease()
if not stored_format then -- the database was flushed
    call('SET', FORMAT, format)
    fence_layout_1_nodes()
end
local instance = record_instance()
local is_intact = seen_instance == '' or has_seen_writes(instance)
if not is_intact and call('HGET', SERVER, 'epoch') == seen_epoch then
    start_epoch()
end
local epoch, write_count = unpack(call('HMGET', SERVER, 'epoch', 'write_count'))
if epoch ~= seen_epoch then
    move_running_sessions(epoch, is_intact)
end
return {live_leases, is_intact and 1 or 0, instance, epoch, tonumber(write_count)}
