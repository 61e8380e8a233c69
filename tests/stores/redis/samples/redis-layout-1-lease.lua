-- Renews a node's lease, and ends those that have run out. Returns the nodes that still had one,
-- each with the milliseconds that were left of it.
-- Leases run on Redis's clock, so the nodes' clocks need not agree.

local node, length, attentive, format = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1', ARGV[4]
local LEASES, HEARD_AT = 'trioflux:leases', 'trioflux:heard_at'
local call = redis.call

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- If no node was heard for long although this one was trying, then Redis was away or its clock
-- jumped. That time counts against nobody.
local silence = now - (call('GET', HEARD_AT) or now)
local excused = attentive and (silence > length / 2 or silence < 0) and silence or 0

local leases, held = call('HGETALL', LEASES), {}
-- Removing comes first: a full Redis lets a script write on once it has begun.
call('DEL', LEASES)
for i = 1, #leases, 2 do
    local ends_at = leases[i + 1] + excused
    if ends_at > now then
        call('HSET', LEASES, leases[i], ends_at)
        held[#held + 1] = {leases[i], ends_at - now}
    end
end
call('HSET', LEASES, node, now + length)
call('SET', HEARD_AT, now)
call('SETNX', 'trioflux:format', format)
return held
