-- The core's traces and programs, in terms of lists of tensors.
local ffi = require "ffi"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C = core.C

local programs = {}

---Opens a trace with tp_trace_begin or tp_trace_fork, and returns a stand-in for each tensor.
---@param open any
---@param tensors taper.Tensor[]
---@return taper.Tensor[]
function programs.begin(open, tensors)
  local stand_ins = handle.Pointers(#tensors)
  local count, pointers = handle.pointers("compile", tensors)
  core.attempt(open, count, pointers, stand_ins)
  return handle.take(count, stand_ins)
end

---The tensors that `at(0, ...)`, `at(1, ...)` and so on lend, up to a NULL.
---@param at any
---@param ... any
---@return taper.Tensor[]
function programs.borrow_all(at, ...)
  local list = {}
  repeat
    local x = handle.borrow(at(#list, ...))
    list[#list + 1] = x
  until not x
  return list
end

---Adds, by identity, the tensors that the current trace has captured and that require gradients.
---@param captured table<number, taper.Tensor>
function programs.add_captured(captured)
  for _, x in ipairs(programs.borrow_all(C.tp_trace_captured)) do
    if x.requires_grad then captured[handle.identity(x)] = captured[handle.identity(x)] or x:keep() end
  end
end

---Ends the current trace, also when it raises.
---@param results taper.Tensor[]
---@param options ffi.cdata*
---@return ffi.cdata* program
function programs.finish(results, options)
  local count, pointers = handle.pointers("compile", results)
  local program = C.tp_trace_end(count, pointers, options)
  if program == nil then core.fail() end
  core.end_call(nil)
  return ffi.gc(program --[[@as ffi.cdata*]], C.tp_program_free)
end

---@param program ffi.cdata*
---@param tensors taper.Tensor[]
---@param result_count integer
---@return taper.Tensor[]
function programs.run(program, tensors, result_count)
  local results = handle.Pointers(result_count)
  core.attempt(C.tp_program_run, program, select(2, handle.pointers("compile", tensors)), results)
  return handle.take(result_count, results)
end

return programs
