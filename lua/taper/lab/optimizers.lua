-- What --optimizer names: AdamW, Muon, SGD, or a Lua file.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local flags = require "taper.lab.flags"
local nn = require "taper.nn"
local optim = require "taper.optim"
local serials = require("taper.nn.members").serials
local shares = require "taper.internal.shares"

local raise = core.raise

local optimizers = {}

local BETAS = { 0.9, 0.95 }
-- Muon's matrices take this many times the rate, so that one --lr suits Muon and AdamW alike.
local MUON_RATE = 10

---The weights of embeddings and of the output layer: a Linear with `head`, or else the last one that was made.
local function ends_of(model)
  local found, last, has_head = {}, nil, false
  for _, module in ipairs(model:modules()) do
    local is_linear = module:is_a(nn.Linear)
    if module:is_a(nn.Embedding) or is_linear and module.head then found[module.weight] = true end
    if is_linear and (not last or serials[module.weight] > serials[last]) then last = module.weight end
    has_head = has_head or is_linear and module.head
  end
  if last and not has_head then found[last] = true end
  return found
end

local function muon(model, settings)
  local ends, hidden, rest = ends_of(model), {}, {}
  for _, p in ipairs(model:parameters()) do
    table.insert(p:dim() >= 2 and not ends[p] and hidden or rest, p)
  end
  if not hidden[1] then raise("--optimizer muon is for the matrices of hidden layers, and this model has none") end
  local groups = optim.decay_groups(rest)
  for _, group in ipairs(groups) do
    group.adamw, group.betas = true, BETAS
  end
  groups[#groups + 1] =
    { params = hidden, lr = settings.lr * MUON_RATE, weight_decay = settings.weight_decay / MUON_RATE }
  return optim.Muon(groups, settings)
end

local function with_decay_groups(class, extra)
  return function(model, settings)
    return class(optim.decay_groups(model:parameters()), arguments.merged(extra, settings))
  end
end

local BUILT_IN = {
  adamw = with_decay_groups(optim.AdamW, { betas = BETAS }),
  muon = muon,
  sgd = with_decay_groups(optim.SGD, { momentum = 0.9 }),
}

local function from_file(path, model, settings, given)
  local make = flags.run_file(path)
  if type(make) == "table" and type(make.defaults) == "table" then
    if make.defaults.weight_decay then return with_decay_groups(make, {})(model, settings) end
    if given.weight_decay then raise("--weight-decay does nothing: the class in %s has no weight_decay", path) end
    return make(model:parameters(), arguments.pass_on(settings, "lr", "schedule", "state_format", "master"))
  end
  local optimizer = type(make) == "function" and make(model:parameters(), settings, model)
  if type(optimizer) ~= "table" or not optimizer.applied_steps then
    raise("%s must return an optimiser's class, or a function from (parameters, options, model) to an optimiser", path)
  end
  local info = debug.getinfo(make, "u")
  if info.nparams >= 2 or info.isvararg then return optimizer end
  for _, key in ipairs({ "lr", "warmup", "schedule", "weight_decay" }) do
    if given[key] then raise("%s does nothing: the function in %s takes no options", flags.spelled(key), path) end
  end
  return optimizer
end

---Refuses a file's optimiser that was not given the options for its state.
local function checked(path, optimizer, settings)
  for key, flag in pairs({ state_format = "--state-format", master = "--no-master" }) do
    if settings[key] ~= nil and optimizer.param_groups[1][key] ~= settings[key] then
      raise("%s does nothing: the function in %s does not pass on options.%s", flag, path, key)
    end
  end
  return optimizer
end

local function narrow(model, options, settings)
  if ("+" .. options.precision .. "+"):find("%+fp32[+@]") then
    raise("--no-master keeps the weights in bfloat16, so it needs a --precision such as bf16, not fp32")
  end
  for _, p in ipairs(model:parameters()) do
    local absent = shares.is_absent(p) -- then it is one element, and must stay so
    p.data = absent and p:detach():as_strided({}, {}):bfloat16():expand(p:shape()) or p:detach():bfloat16()
  end
  settings.master = false
end

---Fills in the rate and the decay that suit the optimiser, where they are not set.
---@param options table<string, any>
---@param lr number the rate that suits the model under AdamW
function optimizers.fill_defaults(options, lr)
  local sgd = options.optimizer == "sgd" -- its decay is added to the gradient, where 0.1 would swamp it
  options.lr, options.weight_decay = options.lr or sgd and 0.1 or lr, options.weight_decay or sgd and 0 or 0.1
end

---@param model taper.nn.Module
---@param options table<string, any>
---@param given table<string, any> those that the user set
---@return taper.optim.Optimizer
function optimizers.build(model, options, given)
  local name, shape = options.optimizer, { warmup = options.warmup }
  if options.schedule ~= "constant" then shape.steps, shape.floor = options.steps, 0.1 end
  local settings = { lr = options.lr, weight_decay = options.weight_decay }
  settings.schedule = optim.schedules[options.schedule](shape)
  settings.state_format = options.state_format
  if options.no_master then narrow(model, options, settings) end
  if flags.is_file(name) then return checked(name, from_file(name, model, settings, given), settings) end
  if not BUILT_IN[name] then raise("unknown optimizer %q (known: adamw, muon, sgd, or a .lua file)", name) end
  return BUILT_IN[name](model, settings)
end

return optimizers
