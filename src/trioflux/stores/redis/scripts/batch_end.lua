-- Runs the batch. Returns the write count, and a result or an error for each operation that ran:
-- it stops early once the results reach MAX_REPLY_BYTES.

local MAX_REPLY_BYTES = 1024 * 1024

local function run_operation(packed)
    local arguments = cmsgpack.unpack(packed)
    return operations[arguments[1]](unpack(arguments, 2))
end

local function measure_result(result)
    if type(result) ~= 'table' then
        return type(result) == 'string' and #result or 8
    end
    local size = 0
    for _, item in ipairs(result) do
        size = size + measure_result(item)
    end
    return size
end

-- Each operation has a length prefix and is decoded separately, so a malformed one fails alone.
local results, reply_bytes, position = {}, 0, 1
while position <= #batch and reply_bytes < MAX_REPLY_BYTES do
    local packed
    packed, position = struct.unpack('>I4c0', batch, position)
    local ok, result = pcall(run_operation, packed)
    if ok then
        results[#results + 1], reply_bytes = result or false, reply_bytes + measure_result(result)
    else
        results[#results + 1] = {err = result.err or result}
    end
end
return {has_written and call('HINCRBY', SERVER, 'write_count', 1) or tonumber(write_count), results}
