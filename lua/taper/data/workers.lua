-- Runs jobs on several cores and takes their results in order. Each job is a short-lived fork of this process, so it
-- sees any Lua value without a copy, and memory grows with the jobs in flight and not with what they share.
local ffi = require "ffi"
local core = require "taper.internal.core"

local C = core.C

local workers = {}

---In the child. Its reply is a mark for success or failure, a warning, a zero byte, and the result or the error.
local function serve(child, job)
  collectgarbage("stop") -- marking would copy every shared page
  local warning = ""
  rawset(core, "warn", function(format, ...) warning = format:format(...):gsub("%z", "") end)
  local _, reply = pcall(function()
    local ok, result = pcall(job)
    return (ok and "+" or "-") .. warning .. "\0" .. tostring(result)
  end)
  C.tp_child_exit(child, reply, #reply)
end

local function receive(child)
  local size = ffi.new("int64_t[1]")
  core.check(C.tp_child_read, child, size, 8)
  local bytes = ffi.new("char[?]", size[0])
  core.check(C.tp_child_read, child, bytes, size[0])
  local head = ffi.string(bytes)
  local result = ffi.string(bytes + #head + 1, math.max(0, tonumber(size[0]) - #head - 1))
  if head:sub(1, 1) ~= "+" then error(result ~= "" and result or head, 0) end
  if #head > 1 then core.warn("%s", head:sub(2)) end
  return result
end

---Calls `fn(submit)`. `submit(job, take)` runs `job()` in one of at most `count` other processes, and later
---`take(its string)` in this one, in the order of submission. A job's error is raised here. Jobs must not use a GPU.
---@param count integer
---@param fn fun(submit: fun(job: (fun(): string), take: fun(result: string)))
function workers.run(count, fn)
  local running = {}
  local function finish_oldest()
    local oldest = running[1]
    local result = receive(oldest.child)
    C.tp_child_close(table.remove(running, 1).child)
    return oldest.take, result
  end
  local function submit(job, take)
    local child, take_oldest, result = ffi.new("tp_child"), nil, nil
    if #running == count then take_oldest, result = finish_oldest() end
    core.check(C.tp_child_start, child)
    if child.id == 0 then serve(child, job) end
    running[#running + 1] = { child = child, take = take }
    if take_oldest then take_oldest(result) end
  end
  core.finally(function()
    for _, each in ipairs(running) do
      C.tp_child_close(each.child)
    end
  end, function()
    fn(submit)
    while running[1] do
      local take, result = finish_oldest()
      take(result)
    end
  end)
end

return workers
