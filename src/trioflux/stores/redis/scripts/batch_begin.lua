-- The start of the batch script: its arguments, and the operations on the node itself.
-- The files that follow add to `operations`, and batch_end.lua runs them.

local node, lease_ms, seen_epoch, batch = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
local epoch, write_count = unpack(call('HMGET', SERVER, 'epoch', 'write_count'))
local has_written = false
local operations = {}

local function get_remaining_lease_ms(holder)
    return (call('HGET', LEASES, holder) or 0) - now_ms
end

-- A node whose renewal is overdue, or that has not seen the current epoch, must renew first.
if get_remaining_lease_ms(node) < lease_ms / 2 or epoch ~= seen_epoch then
    return 0
end

-- `max_bytes` is nil or false if no quota applies.
local function exceeds_user_quota(owner, growth, max_bytes)
    return max_bytes and (call('HGET', USER_BYTES, owner) or 0) + growth > max_bytes
end

function operations.is_alive(holder)
    return get_remaining_lease_ms(holder) > 0
end

function operations.release_lease()
    call('HDEL', LEASES, node)
end

function operations.publish(channel, notification)
    call('PUBLISH', channel, notification)
end

function operations.check_writable()
    call('SET', 'trioflux:pinged_at', now_ms)
end

