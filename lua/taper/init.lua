-- Taper: tensors, autograd and a fusion compiler for training in low precision.
local compile = require "taper.compile"
local tensor = require "taper.tensor"

---@class taper: taper.tensor
---@field [string] any
local tp = { compile = compile.compile, set_compile = compile.set_compile }

for name, fn in pairs(tensor) do
  tp[name] = fn
end

-- The other public names load on first use, so that starting stays quick. These are whole modules.
local MODULES = {
  amp = "taper.amp",
  cuda = "taper.cuda",
  data = "taper.data",
  dist = "taper.dist",
  fs = "taper.io.fs",
  gemm = "taper.gemm",
  hif8 = "taper.hif8",
  json = "taper.io.json",
  linalg = "taper.tensor.linalg",
  lab = "taper.lab",
  models = "taper.models",
  nn = "taper.nn",
  optim = "taper.optim",
  precision = "taper.precision",
  probe = "taper.probe",
  quantization = "taper.quantization",
  testing = "taper.testing",
  tokenizer = "taper.tokenizer",
  train = "taper.train",
}

-- These are fields of a module.
local FIELDS = {
  load = "taper.precision.files",
  save = "taper.precision.files",
  from_dlpack = "taper.io.dlpack",
  to_dlpack = "taper.io.dlpack",
  format = "taper.precision",
  quantize = "taper.precision",
  hadamard = "taper.precision",
  pack = "taper.precision",
  bench = "taper.probe",
  explain = "taper.probe",
  kernel = "taper.probe",
  profile = "taper.probe",
}

return setmetatable(tp, {
  __index = function(_, name)
    if MODULES[name] then tp[name] = require(MODULES[name]) end
    if FIELDS[name] then tp[name] = require(FIELDS[name])[name] end
    return rawget(tp, name)
  end,
})
