-- tp.kernel: CUDA source of the user's own, launched on tensors.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local assembly = require "taper.probe.assembly"
local autograd = require "taper.tensor.autograd"
local common = require "taper.probe.common"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local scope = require "taper.tensor.scope"
local text = require "taper.internal.text"
local tree = require "taper.tensor.tree"

local C, raise, is_tensor = core.C, core.raise, handle.is_tensor
local OPTIONAL, optional = arguments.OPTIONAL, arguments.optional

---@class taper.KernelOptions
---@field name string of the `__global__` function
---@field source string CUDA C++; it may include the toolkit's headers, and Taper's "dtypes.h" and "tile/*.h"
---@field backward? function gets a gradient for each written tensor, then the arguments; gives one per argument
---@field options? string[] for NVRTC, such as "-DTILE=64"
---@field target? string such as "sm_80"; by default the GPU's, or without one "sm_90"

---@class taper.LaunchOptions
---@field grid integer|integer[]
---@field block integer|integer[]
---@field shared? integer bytes of dynamic shared memory
---@field cluster? integer|integer[]

---A compiled CUDA kernel. Call it with a taper.LaunchOptions and its arguments; it returns the tensors that it wrote.
---@class taper.Kernel
---@field name string
---@field parameters {type: string, pointer: boolean, written: boolean}[]
---@field source string
---@field ptx string
---@field log string NVRTC's and the assembler's
---@field target string
---@field registers? integer
---@field spill_bytes? integer
---@field shared_bytes? integer the static part
---@field package cubin? string in hexadecimal
---@field package backward? function
---@field package raw ffi.cdata*
---@overload fun(launch: taper.LaunchOptions, ...): taper.Tensor, ...
local Kernel = {}
Kernel.__index = Kernel

local function fill_sizes(op, what, sizes, given)
  given = type(given) == "table" and given or { given }
  local count = arguments.list(op, what, given)
  if count < 1 or count > 3 then raise("%s: %s must be a number, or a list of up to three", op, what) end
  for i = 1, 3 do
    local size = arguments.integer(op, what, given[i] or 1)
    if size < 1 or size >= 2 ^ 31 then raise("%s: %s must be from 1 to 2^31 - 1, not %d", op, what, size) end
    sizes[i - 1] = size
  end
end

local function shape_of(op, launch)
  launch = arguments.options(op, launch, { grid = OPTIONAL, block = OPTIONAL, cluster = OPTIONAL, shared = 0 })
  local shape = ffi.new("tp_raw_shape")
  fill_sizes(op, "grid", shape.grid, launch.grid)
  fill_sizes(op, "block", shape.block, launch.block)
  fill_sizes(op, "cluster", shape.cluster, launch.cluster or 1)
  local shared = arguments.integer(op, "shared", launch.shared)
  if shared < 0 or shared >= 2 ^ 31 then raise("%s: shared must be a count of bytes, not %d", op, shared) end
  shape.shared_bytes = shared
  return shape
end

---Launches on the arguments, or on copies of those that cannot serve as they are; gives what it launched on.
local function launch_on(kernel, shape, args, copy_written)
  local used = tree.pack(tree.unpack(args))
  for i, parameter in ipairs(kernel.parameters) do
    local x = args[i]
    if is_tensor(x) and (parameter.written and copy_written or not x:is_contiguous()) then used[i] = x:clone() end
  end
  local pointers = handle.Pointers(used.n)
  for i = 1, used.n do
    pointers[i - 1] = handle.operand(kernel.name, used[i])
  end
  core.check(C.tp_raw_kernel_launch, kernel.raw, shape, used.n, pointers)
  return used
end

local function written_among(kernel, args)
  local written = {}
  for i, parameter in ipairs(kernel.parameters) do
    if parameter.written then written[#written + 1] = args[i] end
  end
  return written
end

local function differentiable(kernel, shape)
  return autograd.custom_op({
    forward = function(saved, ...)
      saved.args = launch_on(kernel, shape, tree.pack(...), true)
      return unpack(written_among(kernel, saved.args))
    end,
    backward = function(saved, ...)
      local values = tree.pack(...)
      for i = 1, saved.args.n do
        values[values.n + i] = saved.args[i]
      end
      return kernel.backward(unpack(values, 1, values.n + saved.args.n))
    end,
  })
end

---The position of the first argument that needs a gradient, if any does.
local function check_arguments(kernel, args)
  if args.n ~= #kernel.parameters then
    local wanted = text.count(#kernel.parameters, "argument")
    raise("%s takes %s after the launch table, not %d", kernel:signature(), wanted, args.n)
  end
  local needs_grad = nil
  for i, parameter in ipairs(kernel.parameters) do
    local x = args[i]
    if not (is_tensor(x) or type(x) == "number" or type(x) == "boolean" or ffi.istype("int64_t", x)) then
      local wanted = parameter.pointer and "a tensor" or "a number"
      raise("%s: argument %d (%s) must be %s, not %s", kernel.name, i, parameter.type, wanted, arguments.describe(x))
    end
    if core.modes.grad and is_tensor(x) and x.requires_grad then needs_grad = needs_grad or i end
  end
  return needs_grad
end

local function call(kernel, shape, args)
  local needs_grad, results = check_arguments(kernel, args), nil
  if not needs_grad then
    results = written_among(kernel, launch_on(kernel, shape, args, #control.conditions > 0))
  elseif kernel.backward then
    results = { differentiable(kernel, shape)(tree.unpack(args)) }
  else
    raise("%s: argument %d needs a gradient, and the kernel has no backward; give it one, or call it under tp.no_grad",
      kernel.name, needs_grad)
  end
  local targets = written_among(kernel, args)
  for i, target in ipairs(targets) do
    if not rawequal(target, results[i]) then target:copy_(results[i]) end
  end
  return unpack(targets)
end

function Kernel:__call(launch, ...)
  if type(launch) ~= "table" then
    raise("%s: the first argument is the launch, as in {grid = 128, block = 256}", self.name)
  end
  return scope.scope(call, self, shape_of(self.name, launch), tree.pack(...))
end

---The name and the types of the parameters, as the compiler sees them.
---@return string
function Kernel:signature()
  local types = {}
  for i, parameter in ipairs(self.parameters) do
    types[i] = parameter.type
  end
  return ("%s(%s)"):format(self.name, table.concat(types, ", "))
end

function Kernel:__tostring()
  local line = ("kernel %s for %s"):format(self:signature(), self.target)
  if not self.registers then return line end
  line = ("%s: %d registers, %s spilled, %s shared"):format(line, self.registers, text.bytes(self.spill_bytes),
    text.bytes(self.shared_bytes))
  return table.concat({ line, unpack(assembly.warnings(self.log)) }, "\n")
end

---The machine code, through the toolkit's nvdisasm.
---@return string
function Kernel:sass()
  return assembly.sass(self.cubin or raise("sass: NVRTC cannot assemble for %s, so there is only PTX", self.target))
end

---Where the toolkit's headers may be. conda keeps them under targets/.
local function toolkit_includes()
  local home = assembly.toolkit()
  local target = jit.arch == "arm64" and "sbsa-linux" or "x86_64-linux"
  return { home .. "/targets/" .. target .. "/include", home .. "/include" }
end

local function compiler_options(definition)
  local options = {}
  for i = 1, arguments.list("kernel", "options", definition.options) do
    local option = definition.options[i]
    if type(option) ~= "string" then raise("kernel: options are strings, not %s", arguments.describe(option)) end
    if option:find("%z") then raise("kernel: option %d has a zero byte", i) end
    options[i] = option
  end
  if definition.source:find("#%s*include") then
    for _, folder in ipairs(toolkit_includes()) do
      options[#options + 1] = "-I" .. folder
    end
  end
  return options
end

local function device_for(target)
  if target or modes.device_count("cuda") == 0 then return common.offline("kernel", target or "sm_90") end
  local default = modes.get("device")
  return arguments.device("kernel", default ~= "cpu" and default or "cuda")
end

---Compiles a CUDA kernel. Call the result as `kernel({grid = 128, block = 256}, y, x, 2.0, n)`: numbers are converted
---to the types in its signature, and tensors are checked against them. Tensors behind `const` pointers are read, and
---the others are written in place and returned; one that is not contiguous goes through a copy. It works inside
---tp.compile and tp.when. Compiling needs no GPU.
---@param definition taper.KernelOptions
---@return taper.Kernel
local function kernel(definition)
  definition = arguments.options("kernel", definition,
    { name = "", source = "", options = {}, backward = optional("function"), target = optional("string") })
  if definition.name == "" or definition.source == "" then raise("kernel: give a name and a source") end
  if (definition.name .. definition.source):find("%z") then raise("kernel: the name or the source has a zero byte") end
  local device, options = device_for(definition.target), compiler_options(definition)
  local strings = ffi.new("const char *[?]", #options + 1)
  for i, option in ipairs(options) do
    strings[i - 1] = option
  end
  core.anchor(options)
  local raw = core.pointer(C.tp_raw_kernel_new, device, definition.name, definition.source, strings)
  local made = common.describe(C.tp_raw_kernel_describe, raw)
  made.name, made.backward, made.raw = definition.name, definition.backward, raw
  return setmetatable(made, Kernel --[[@as table]])
end

arguments.strict(Kernel)
return kernel
