-- tp.explain: the kernels that a function becomes.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local assembly = require "taper.probe.assembly"
local common = require "taper.probe.common"
local compile = require("taper.compile").compile
local core = require "taper.internal.core"
local recompute_share = require("taper.compile").recompute_share
local text = require "taper.internal.text"
local tp = require "taper.tensor"
local tree = require "taper.tensor.tree"
local utf8 = require "taper.internal.utf8"

local C = core.C

---@class taper.ExplainOptions
---@field target? string such as "sm_90": plan and compile for that GPU, which need not be there
---@field eager? boolean run the function as it is, and explain each launch that it makes

local OPTIONS = { target = arguments.optional("string"), eager = false }

local WIDTH = 110

---What a function becomes. It prints step by step.
---@class taper.Explanation
---@field steps taper.Launch[] in the order in which they run
---@field kernels taper.Launch[] the generated kernels among them
---@field ops integer how many primitive ops they hold
---@field target? string
---@field arena_bytes? integer of a compiled function's temporaries
---@field buffers? {offset: integer, bytes: integer, first: integer, last: integer}[] the temporaries, and their steps
local Explanation = {}
Explanation.__index = Explanation

-- ---- Text ----

local function ops_text(step)
  if #step.ops == 0 then return "finishes the partial results of a reduction" end
  local words, run = {}, 0
  for i, op in ipairs(step.ops) do
    run = run + 1
    if step.ops[i + 1] ~= op then words[#words + 1], run = run > 1 and op .. "*" .. run or op, 0 end
  end
  return "ops: " .. table.concat(words, " ")
end

local function launch_text(step)
  local parts = { ("%s of %d threads"):format(text.count(step.blocks, "block"), step.threads) }
  if step.registers then
    parts[2] = step.registers .. " registers"
    parts[3] = step.spill_bytes > 0 and text.bytes(step.spill_bytes) .. " spilled" or "no spills"
  end
  parts[#parts + 1] = text.bytes(step.shared_bytes) .. " shared"
  parts[#parts + 1] = ("occupancy %.0f%%"):format(100 * step.occupancy)
  return table.concat(parts, ", ")
end

local function step_text(index, step)
  local shape = step.dtype and step.shape .. " " .. step.dtype or step.shape
  local facts = { step.schedule or step.kind, shape, text.bytes(step.bytes) .. " moved" }
  if step.flops > 0 then facts[#facts + 1] = text.flops(step.flops) end
  local place = step.place ~= "" and "  in " .. utf8.printable(step.place) or ""
  local lines, indent = { ("%3d  %s  (%s)%s"):format(index, step.name, table.concat(facts, ", "), place) }, (" "):rep(7)
  if step.kind == "kernel" then lines[#lines + 1] = text.wrap(ops_text(step), WIDTH, indent) end
  if step.threads then lines[#lines + 1] = indent .. launch_text(step) end
  for _, warning in ipairs(assembly.warnings(step.log)) do
    lines[#lines + 1] = text.wrap(warning, WIDTH, indent)
  end
  if step.why then lines[#lines + 1] = text.wrap("why: " .. step.why, WIDTH, indent) end
  if step.ended then lines[#lines + 1] = text.wrap("ends: " .. step.ended, WIDTH, indent) end
  return table.concat(lines, "\n")
end

local function memory_text(self)
  local total = 0
  for _, buffer in ipairs(self.buffers) do
    total = total + buffer.bytes
  end
  if total == 0 then return "memory: no temporaries" end
  return ("memory: an arena of %s holds %s, of %s in all"):format(text.bytes(self.arena_bytes),
    text.count(#self.buffers, "buffer"), text.bytes(total))
end

function Explanation:__tostring()
  if #self.steps == 0 then return "Nothing is launched: the function computes nothing that it returns or stores." end
  local others = #self.steps - #self.kernels
  local lines = { ("%s in %s%s, for %s"):format(text.count(self.ops, "op"), text.count(#self.kernels, "kernel"),
    others > 0 and " and " .. text.count(others, "other step") or "", self.target or self.steps[1].device) }
  for index, step in ipairs(self.steps) do
    lines[#lines + 1] = step_text(index, step)
  end
  if self.buffers then lines[#lines + 1] = memory_text(self) end
  return table.concat(lines, "\n")
end

local function field_of(self, field, index)
  local step = index == nil and (self.kernels[1] or self.steps[1]) or self.steps[index]
  if not step then core.raise("%s: there is no step %s", field, arguments.describe(index or 1)) end
  if step[field] then return step[field] end
  local hint = step.source and 'it is for the cpu; pass {target = "sm_90"}' or "it is no generated kernel"
  core.raise("%s: the step %s has none, since %s", field, step.name, hint)
end

---The source of a step; by default, of the first kernel.
---@param step? integer
---@return string
function Explanation:source(step) return field_of(self, "source", step) end

---The PTX of a step; by default, of the first kernel.
---@param step? integer
---@return string
function Explanation:ptx(step) return field_of(self, "ptx", step) end

---The machine code of a step, through the toolkit's nvdisasm; by default, of the first kernel.
---@param step? integer
---@return string
function Explanation:sass(step) return assembly.sass(field_of(self, "cubin", step)) end

---The memory plan as a table: each temporary's place in the arena, and the steps that it lives through.
---@return string
function Explanation:memory()
  if not self.buffers then core.raise("memory: eager code has no memory plan") end
  local rows = { { "offset", "size", "steps", "made by", "in" } }
  for _, buffer in ipairs(self.buffers) do
    local maker, life = self.steps[buffer.first], buffer.first .. "-" .. buffer.last
    rows[#rows + 1] = { buffer.offset, text.bytes(buffer.bytes), life, maker.name, maker.place }
  end
  return memory_text(self) .. (#rows > 1 and "\n" .. text.grid("rrrll", rows) or "")
end

-- ---- Tracing and planning ----

local CODE = { "source", "ptx", "cubin", "log", "target", "registers", "spill_bytes", "stack_bytes",
  "shared_bytes", "threads", "blocks_per_sm", "occupancy" }

local function finish(found)
  found.kernels = {}
  for _, step in ipairs(found.steps) do
    for _, field in ipairs(step.code_of and CODE or {}) do
      step[field] = found.steps[step.code_of][field]
    end
    step.code_of = nil
    if step.kind == "kernel" then found.kernels[#found.kernels + 1] = step end
  end
  table.sort(found.buffers or {}, function(a, b)
    return a.first < b.first or a.first == b.first and a.offset < b.offset
  end)
  return setmetatable(found, Explanation)
end

local function watched(fn, args)
  local found = { steps = common.watch(fn, args, true), ops = 0 }
  for _, step in ipairs(found.steps) do
    found.ops = found.ops + #step.ops * (step.members or 1)
  end
  return found
end

---The trace for these arguments. Nothing runs, so the Lua state that tracing changed goes back to what it was.
local function trace(compiled, args)
  local variant = compiled:variant(tree.unpack(args))
  for _, guard in ipairs(variant.guards) do
    rawset(guard.object, guard.key, guard.entry)
  end
  return variant
end

---A trace of its own, of which only the graph is wanted: unfused, the CPU compiles nothing for it.
local function trace_for_gpu(given, args)
  C.tp_imitate_gpu(true)
  local options = { exact = given.options.exact, recompute = recompute_share(given.options) }
  options.fuse = tp.device_count("cuda") > 0
  local compiled = compile(given.fn, options)
  return core.finally(function() C.tp_imitate_gpu(false) end, trace, compiled, args)
end

local function planned(fn, args, options)
  local compiled, replan = common.is_compiled(fn) and fn or compile(fn), nil
  if options.target then
    common.offline("explain", options.target)
    local exact, fuse = compiled.options.exact or options.eager, compiled.options.fuse and not options.eager
    replan = ffi.new("tp_compile_options", exact, not fuse)
  end
  local variant = replan and trace_for_gpu(compiled, args) or trace(compiled, args)
  core.anchor(variant)
  local found = common.describe(C.tp_explain, variant.program, replan)
  found.target = options.target
  return found
end

---Shows what `fn(...)` becomes when compiled, without running it: which ops fused into which kernel and why each group
---ended; every kernel's source, PTX, registers, spills, shared memory, grid and occupancy; and the memory plan. A
---taper.ExplainOptions may come last.
---@param fn function|table
---@param ... any
---@return taper.Explanation
local function explain(fn, ...)
  local args, options = common.split("explain", OPTIONS, fn, ...)
  return finish(options.eager and not options.target and watched(fn, args) or planned(fn, args, options))
end

arguments.strict(Explanation)
return explain
