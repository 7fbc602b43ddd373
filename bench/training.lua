-- A training step, as `taper train` runs it: a batch from the host, forward, backward, clipping and the update.
local Step = require "taper.train.step"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local models = require "bench.models"
local optimizers = require "taper.lab.optimizers"
local timing = require "bench.timing"
local tp = require "taper"

local training = {}

local CHECKED_STEPS, MEAN_DOCUMENT = 20, 600

---A block format that no kernel knows: 15 levels, with a step that follows the mean magnitude of 64 elements.
local USER_FORMAT = tp.format({
  name = "user",
  block = 64,
  quantize = function(blocks)
    local step = blocks:abs():mean(-1, { keepdim = true }):clamp_min(1e-30) * 0.5
    return (blocks * (1 / step)):round():clamp(-7, 7) * step
  end,
})

-- What a case's variant changes in the recipe of its precision.
local RECIPE_VARIANTS = {
  head = { head = true },
  delay_weights = { delay_weights = true },
  packed = { save_codes = true },
  fp8_products = { fp8_products = true },
  user = { input = USER_FORMAT, weight = USER_FORMAT, grad = USER_FORMAT },
}

local function new_model(job)
  tp.set_default_device(job.device)
  tp.seed(0)
  return models.new(job.model, job.preset)
end

local function new_optimizer(job, model)
  local options = arguments.merged(job.adamw, { state_format = job.variant == "state" and "mxfp8" or nil })
  if not job.optimizer then return tp.optim.AdamW(model:parameters(), options) end
  options.optimizer, options.schedule, options.warmup = job.optimizer, "constant", 0
  return optimizers.build(model, options, {})
end

---Numbers below `count` that follow Zipf's law, so the loss falls, and rows of an embedding collide as they do on text.
local function zipf(count, shape) return (tp.pow(count, tp.rand(shape)) - 1):floor():clamp(0, count - 1):int() end

---Each token's document and its position in that, for documents of random lengths: (steps, 2, batch, length).
local function documents(batch, length)
  local starts = tp.rand({ CHECKED_STEPS, batch, length }):lt(1 / MEAN_DOCUMENT):long()
  local places = tp.arange(0, length)
  return tp.stack({ starts:cumsum(3), places - (starts * places):cummax(3) }, 2):int()
end

---Writes the weights that `prepare` starts from, for a peer.
function training.write_weights(job) tp.save(job.weights, new_model(job):state_dict()) end

---Writes the batches to the job's path. Gives the model's settings.
function training.write_batches(job)
  local model, batch = new_model(job)
  local config = model.config
  if config.classes then
    local images = tp.randn({ batch, 3, config.side, config.side })
    tp.save(job.batches, { images = images, labels = zipf(config.classes, { CHECKED_STEPS, batch }) })
  else
    local tokens = zipf(config.vocab, { CHECKED_STEPS, 2, batch, config.context })
    if config.window then tokens = tp.cat({ tokens, documents(batch, config.context) }, 2) end
    tp.save(job.batches, { tokens = tokens })
  end
  return config
end

---One batch of images stays on the device, since copying it there would take as long as the step.
local function loader(path, device)
  local saved, taken = tp.load(path, { device = "cpu" }), 0
  local batches, images = saved.tokens or saved.labels, saved.images and saved.images:to(device)
  return {
    rewind = function() taken = 0 end,
    next = function()
      taken = taken % #batches + 1
      if images then return images, batches[taken]:to(device) end
      local parts = {}
      for i = 1, batches:size(2) do
        parts[i] = batches[{ taken, i }]:to(device)
      end
      return unpack(parts)
    end,
  }
end

local function chunked_loss(model, ids, targets)
  return tp.nn.linear_cross_entropy(model:features(ids), model.head.weight, targets)
end

local function loss_within_documents(model, ids, targets, numbers, positions)
  return tp.models.cross_entropy(model, ids, targets, { documents = numbers, positions = positions })
end

local function measure(step, device)
  local figures = { losses = {} }
  for i = 1, CHECKED_STEPS do
    local loss = tp.scope(function() return step:run():item() end)
    assert(loss < math.huge, ("the loss of step %d is %g"):format(i, loss))
    figures.losses[i] = loss
    figures.first_step_at = figures.first_step_at or core.C.tp_clock()
  end
  figures.ms = timing.median_ms(function() step:run() end, device)
  figures.peak_bytes = tp.memory(device).peak
  return figures
end

---Compiles the step. Gives the function that finds the first losses, the time of the first, and then a step's cost.
function training.prepare(job)
  local model = new_model(job)
  local settings = { model = model, optimizer = new_optimizer(job, model), clip = job.clip, accumulate = 1 }
  settings.data = loader(job.batches, job.device)
  if model.config.window then settings.objective = loss_within_documents end
  local changes = RECIPE_VARIANTS[job.variant]
  local recipe = changes and tp.amp.recipe(arguments.merged(changes, { base = job.precision }))
  if job.variant == "lean" then settings.objective, settings.compile = chunked_loss, { recompute = math.huge } end
  local step = Step.new(settings, tp.precision.setup(recipe or job.precision))
  if not job.at_once then step:run(tp.explain) end -- which compiles and does not run
  settings.data:rewind()
  return function() return measure(step, job.device) end
end

return training
