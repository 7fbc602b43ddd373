-- Running a sweep's next run in the compiled step of the one before it, where only their values differ.
--
-- A trace is tied to the tensors of one model, optimiser and precision, so the new run's first state is copied into
-- those. That is sound only where all state is in their state dicts and the optimiser's starts at zero. The built-in
-- parts promise that; a user's file is traced for each run.
local arguments = require "taper.internal.arguments"
local dist = require "taper.dist"
local flags = require "taper.lab.flags"
local json = require "taper.io.json"
local phases = require "taper.train.phases"
local setup = require "taper.amp.setup"

local reuse = {}

---A text that is equal for runs that can share a compiled step.
---@param given table<string, any> the options of `taper train`
---@return string
function reuse.key(given) return json.encode(arguments.merged(given, { seed = 0, lr = 0, weight_decay = 0 })) end

local function is_built_in(options)
  local own = flags.is_file(options.model) or flags.is_file(options.optimizer) or flags.is_file(options.precision)
  local special = options.state_format or options.no_master or options.lora -- their state may not start at zero
  return not (own or special) and not phases.parse(options.precision)[2]
end

local function restart(kept, settings)
  kept.model:load_state_dict(settings.model:state_dict())
  local first = settings.optimizer:state_dict()
  for name, x in pairs(kept.optimizer:state_dict()) do
    if name:find("^state%.") then first[name] = x:zero_() end
  end
  -- Loading a count of 0 would make the optimiser forget which parameters take part, and so trace again.
  first.steps = kept.optimizer:applied_steps():clone()
  kept.optimizer:load_state_dict(first)
  kept.optimizer:applied_steps():zero_()
  kept.precision:load_state_dict(setup.setup(settings.precision):state_dict())
end

---Changes fit's `settings` to use what the last run kept, if anything, and gives what to keep for the next, which
---also takes fit's traces.
---@param kept? table from the last run with the same key, if that ended well
---@param settings table of a new experiment
---@param options table<string, any> its options
---@return table?
function reuse.apply(kept, settings, options)
  if not is_built_in(options) or settings.resume or dist.size() > 1 then return nil end
  if kept then restart(kept, settings) end
  kept = kept or { model = settings.model, optimizer = settings.optimizer, precision = setup.setup(options.precision) }
  settings.model, settings.optimizer, settings.precision = kept.model, kept.optimizer, kept.precision
  return kept
end

return reuse
