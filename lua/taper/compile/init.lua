-- tp.compile: traces a function once for each kind of call, and replays it.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local assignments = require "taper.compile.assignments"
local autograd = require "taper.tensor.autograd"
local backward = require "taper.compile.backward"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local programs = require "taper.compile.programs"
local scope = require "taper.tensor.scope"
local tree = require "taper.tensor.tree"

local C, is_tensor = core.C, handle.is_tensor

local compile = {}

local WARN_AT, MOST_VARIANTS, RECOMPUTE = 8, 32, 0.01
local enabled = true

---The share of memory traffic that a function with these options may spend on making values again.
---@nodoc
---@param options {fuse: boolean, recompute?: number}
---@return number
function compile.recompute_share(options)
  local keeps_all = core.modes.repeatable or not options.fuse -- a second copy may round otherwise
  return options.recompute or keeps_all and 0 or RECOMPUTE
end

---With false, compiled functions run their ops eagerly, for debugging.
---@param on boolean
function compile.set_compile(on)
  if type(on) ~= "boolean" then core.raise("set_compile: expected true or false, got %s", arguments.describe(on)) end
  enabled = on
end

---One trace.
---@nodoc
---@class taper.Variant
---@field program ffi.cdata*
---@field call table the arguments and modes, with placeholders for tensors
---@field guards taper.Guard[]
---@field captured table<number, taper.Tensor> those that require gradients
---@field aliases table<integer, integer|taper.Tensor>
---@field backpropagates? boolean the function runs a backward pass
---@field results table with placeholders for tensors
---@field result_count integer
---@field backward? taper.CompiledBackward

---@class taper.Compiled
---@field fn function
---@field options {exact: boolean, fuse: boolean, recompute?: number}
---@field variants taper.Variant[] the latest used comes first
---@field traces integer how many were made
---@field package arena ffi.cdata*
---@overload fun(...): ...
local Compiled = {}
Compiled.__index = Compiled

local function same(was, now)
  if is_tensor(was) or is_tensor(now) then return is_tensor(was) and is_tensor(now) end
  if type(was) ~= "table" or type(now) ~= "table" or getmetatable(was) or getmetatable(now) then
    return type(was) == type(now) and (was == now and (was ~= 0 or 1 / was == 1 / now) or was ~= was and now ~= now)
  end
  for key, value in pairs(was) do
    if not same(value, now[key]) then return false end
  end
  for key in pairs(now) do
    if type(was[key]) == "nil" then return false end
  end
  return true
end

---Finds the arguments that cannot have a stand-in of their own, because their gradients must reach one tensor. Each
---maps to the position of an earlier argument that is the same tensor, or to the tensor itself if the function also
---captures it or must run its hooks.
---@param tensors taper.Tensor[]
---@param variant taper.Variant
---@return table<integer, integer|taper.Tensor>
local function find_aliases(tensors, variant)
  local aliases, first = {}, {}
  for i, x in ipairs(tensors) do
    local identity = x.requires_grad and handle.identity(x)
    if identity then
      local hooked = variant.backpropagates and autograd.hook_revisions[identity] and x
      aliases[i], first[identity] = variant.captured[identity] or hooked or first[identity], first[identity] or i
    end
  end
  return aliases
end

local function same_aliases(was, now)
  for i, alias in pairs(was) do
    if not rawequal(alias, now[i]) then return false end
    now[i] = nil
  end
  return next(now) == nil
end

---@param variant taper.Variant
---@return string? difference
local function mismatch(variant, call, tensors, count, pointers)
  for i = 1, math.max(call.args.n, variant.call.args.n) do
    local was, now = variant.call.args[i], call.args[i]
    if not same(was, now) then
      if type(was) == "table" and type(now) == "table" then return ("argument %d changed"):format(i) end
      return ("argument %d was %s and is now %s"):format(i, arguments.describe(was), arguments.describe(now))
    end
  end
  if not same(variant.call, call) then return "a mode (gradients, autocast, tp.when) changed" end
  if not same_aliases(variant.aliases, find_aliases(tensors, variant)) then
    return "an argument that requires gradients changed which other tensor it is, or has hooks"
  end
  local why = guards.mismatch(variant.guards) or C.tp_program_mismatch(variant.program, count, pointers)
  return why ~= nil and (type(why) == "string" and why or ffi.string(why)) or nil
end

local function under_conditions(call, index, fn)
  if index > #call.conditions then return fn(tree.unpack(call.args)) end
  return control.when(call.conditions[index], under_conditions, call, index + 1, fn)
end

---A backward pass in the trace has the hooks of its leaves built in, so it depends on them.
---@param variant taper.Variant
---@param backpropagates boolean
local function note_captured(variant, backpropagates)
  programs.add_captured(variant.captured)
  variant.backpropagates = variant.backpropagates or backpropagates
  for identity in pairs(backpropagates and variant.captured or {}) do
    guards.get(autograd.hook_revisions, identity)
  end
end

---@param self taper.Compiled
local function trace(self, variant, call, stand_ins)
  local options = ffi.new("tp_compile_options", self.options.exact, not self.options.fuse, self.arena)
  guards.watch(tree.structure(call.args)) -- the objects among them, which the function gets as they are
  local seen = {}
  for i, stand_in in ipairs(stand_ins) do
    local alias = variant.aliases[i]
    seen[i] = type(alias) == "number" and stand_ins[alias] or alias or stand_in
  end
  call = tree.fill(call, seen)
  local assigned, passes = assignments.watch(call.args), autograd.passes
  local returned = tree.pack(
    core.finally(
      function() note_captured(variant, autograd.passes > passes) end,
      function() return under_conditions(call, 1, self.fn) end
    )
  )
  local results = { returned, control.traced_taps, assigned() }
  local outputs = tree.tensors(results)
  variant.results = tree.structure(results)
  variant.backward = backward.trace(stand_ins, outputs, options)
  C.tp_trace_recompute(compile.recompute_share(self.options))
  variant.program, variant.result_count = programs.finish(outputs, options), #outputs
end

---Traces once more if the function turns out to capture one of its arguments, or to need its hooks.
---@param self taper.Compiled
local function record(self, call, tensors, captured, backpropagates)
  local variant = { call = tree.structure(call), captured = captured, backpropagates = backpropagates }
  variant.aliases = find_aliases(tensors, variant)
  local conditions, stand_ins = control.conditions, programs.begin(C.tp_trace_begin, tensors)
  control.conditions, control.traced_taps, control.may_reround = {}, {}, not self.options.exact
  guards.begin()
  local ok, why = pcall(scope.scope, trace, self, variant, call, stand_ins)
  C.tp_trace_abandon()
  variant.guards = guards.finish()
  control.conditions, control.traced_taps, control.may_reround = conditions, nil, false
  if not same_aliases(variant.aliases, find_aliases(tensors, variant)) then
    return record(self, call, tensors, captured, variant.backpropagates)
  end
  if not ok then error(why, 0) end
  return variant
end

---The trace for these arguments, made if need be, without running it; and their tensors.
---@nodoc
---@param ... any
---@return taper.Variant, taper.Tensor[]
function Compiled:variant(...)
  local now = core.modes
  local call = { now.grad, now.autocast, now.tf32, now.repeatable, modes.get("anomaly") or false }
  call.args, call.conditions = tree.pack(...), control.conditions
  local tensors = tree.tensors(call)
  local count, pointers = handle.pointers("compile", tensors)
  local variants, first_difference = self.variants, nil
  for i, variant in ipairs(variants) do
    local difference = mismatch(variant, call, tensors, count, pointers)
    if not difference then
      table.insert(variants, 1, table.remove(variants, i))
      return variant, tensors
    end
    first_difference = first_difference or difference
  end
  local variant = record(self, call, tensors, {})
  table.insert(variants, 1, variant)
  variants[MOST_VARIANTS + 1] = nil
  self.traces = self.traces + 1
  if self.traces == WARN_AT then
    local defined = debug.getinfo(self.fn, "S")
    core.warn(
      "the function at %s:%d has been compiled %d times, the last because %s. Keep shapes fixed, and pass "
        .. "values that change as tensors",
      defined.short_src,
      defined.linedefined,
      WARN_AT,
      first_difference
    )
  end
  return variant, tensors
end

function Compiled:__call(...)
  if not enabled or control.traced_taps then return self.fn(...) end -- inside a trace, it is inlined
  local variant, tensors = self:variant(...)
  local outputs = programs.run(variant.program, tensors, variant.result_count)
  if variant.backward then backward.attach(variant.backward, tensors, outputs) end
  local results = tree.fill(variant.results, outputs)
  guards.apply(variant.guards)
  for name, x in pairs(results[2]) do
    control.taps[name] = x:keep()
  end
  if results[3][1] then assignments.apply(results[3], tree.pack(...)) end
  return tree.unpack(results[1])
end

---What the latest call ran: its ops, generated kernels, library calls, arena bytes and device-graph captures; and how
---many traces the function has needed.
---@return {ops: integer, kernels: integer, calls: integer, arena_bytes: integer, captures: integer, traces: integer}
function Compiled:stats()
  if not self.variants[1] then core.raise("stats: the function has not been called yet") end
  local stats = ffi.new("tp_program_stats")
  C.tp_program_describe(self.variants[1].program, stats)
  return {
    ops = stats.ops,
    kernels = stats.kernels,
    calls = stats.calls,
    traces = self.traces,
    arena_bytes = tonumber(stats.arena_bytes),
    captures = tonumber(stats.captures),
  }
end

---Records everything that `fn` does as one graph, and replays it as fused kernels. Plain Lua values that `fn` reads
---through upvalues are frozen when it is traced. With `exact`, it rounds where eager code does; with `fuse = false`,
---every op stays apart, and on the CPU runs in the plain evaluator. `recompute` is the share of extra memory traffic
---that it may spend on making activations again instead of holding them for backward: 0.01 by default, and 0 for none.
---@param fn function|table
---@param options? {exact?: boolean, fuse?: boolean, recompute?: number}
---@return taper.Compiled
function compile.compile(fn, options)
  local callable = fn
  if not arguments.is_callable(fn) then
    core.raise("compile: expected a function or a module, got %s", arguments.describe(fn))
  end
  if type(fn) ~= "function" then fn = function(...) return callable(...) end end
  options = arguments.options("compile", options, { exact = false, fuse = true, recompute = arguments.OPTIONAL })
  local share = options.recompute
  if share ~= nil and not (type(share) == "number" and share >= 0) then
    core.raise("compile: recompute must be a number of at least 0, not %s", arguments.describe(share))
  end
  local arena = ffi.gc(core.pointer(C.tp_arena_new), C.tp_arena_release)
  return setmetatable(
    { fn = fn, options = options, variants = {}, traces = 0, arena = arena },
    Compiled --[[@as table]]
  )
end

arguments.strict(Compiled)
return arguments.strict(compile)
