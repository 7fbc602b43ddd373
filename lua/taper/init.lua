-- Taper: tensors, autograd and a fusion compiler for training in low precision.
local autograd = require "taper.autograd"
local compile = require "taper.jit.compile"
local control = require "taper.jit.control"
local modes = require "taper.modes"
local scope = require "taper.scope"

---@class taper
---@field [string] any
local tp = {
  custom_op = autograd.custom_op,
  grad = autograd.grad,
  recompute = autograd.recompute,

  compile = compile.compile,
  set_compile = compile.set_compile,
  indices_valid = control.indices_valid,
  state = control.state,
  tap = control.tap,
  when = control.when,

  allow_tf32 = modes.allow_tf32,
  deterministic = modes.deterministic,
  device_count = modes.device_count,
  enable_grad = modes.enable_grad,
  get_default_device = modes.get_default_device,
  is_grad_enabled = modes.is_grad_enabled,
  no_grad = modes.no_grad,
  seed = modes.seed,
  set_default_device = modes.set_default_device,
  synchronize = modes.synchronize,

  empty_cache = scope.empty_cache,
  fuse = scope.fuse,
  memory = scope.memory,
  reset_peak_memory = scope.reset_peak_memory,
  scope = scope.scope,
  set_memory_limit = scope.set_memory_limit,
}

for name, fn in pairs(require "taper.tensor") do
  tp[name] = fn
end

-- Names that other modules export load on first use, so that starting stays quick. tp.nn is the module taper.nn; these
-- others are fields of a module.
local FIELDS = {
  load = "taper.io",
  save = "taper.io",
  from_dlpack = "taper.io.dlpack",
  to_dlpack = "taper.io.dlpack",
  format = "taper.precision",
  quantize = "taper.precision",
  bench = "taper.probe",
  explain = "taper.probe",
  kernel = "taper.probe",
  profile = "taper.probe",
}

return setmetatable(tp, {
  __index = function(_, name)
    if type(name) ~= "string" or not name:find("^%a%w*_?%w*$") then return nil end
    local module = FIELDS[name] or "taper." .. name
    if not package.searchpath(module, package.path) then return nil end
    tp[name] = FIELDS[name] and require(module)[name] or require(module)
    return rawget(tp, name)
  end,
})
