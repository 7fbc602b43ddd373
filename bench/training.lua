-- A training step, as `taper train` runs it: a batch from the host, forward, backward, clipping and AdamW.
local Step = require "taper.train.step"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local timing = require "bench.timing"
local tp = require "taper"

local training = {}

local CHECKED_STEPS = 20

-- Models that are not presets, by the name that a case gives as its preset.
local SHAPES = {
  billion = {
    batch = 4,
    config = { vocab = 32768, context = 4096, layers = 16, width = 2048, heads = 16, kv_heads = 4, hidden = 8192,
      norm = "plain_rms", tied = false },
  },
}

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
  packed = { save_codes = true },
  fp8_products = { fp8_products = true },
  user = { input = USER_FORMAT, weight = USER_FORMAT, grad = USER_FORMAT },
}

local function new_model(job)
  tp.set_default_device(job.device)
  tp.seed(0)
  local Model = require((job.model == "resnet" and "bench." or "taper.models.") .. job.model)
  local shape = SHAPES[job.preset]
  if shape then return Model(shape.config), shape.batch end
  return Model(job.preset), Model.batch_sizes[job.preset]
end

---Numbers below `count` that follow Zipf's law, so the loss falls, and rows of an embedding collide as they do on text.
local function zipf(count, shape) return (tp.pow(count, tp.rand(shape)) - 1):floor():clamp(0, count - 1):int() end

---Writes the batches, and for a peer the weights, to the job's paths. Gives the model's settings.
function training.write_inputs(job, with_weights)
  local model, batch = new_model(job)
  local config = model.config
  if with_weights then tp.save(job.weights, model:state_dict()) end
  if config.classes then
    local images = tp.randn({ batch, 3, config.side, config.side })
    tp.save(job.batches, { images = images, labels = zipf(config.classes, { CHECKED_STEPS, batch }) })
  else
    tp.save(job.batches, { tokens = zipf(config.vocab, { CHECKED_STEPS, 2, batch, config.context }) })
  end
  return config
end

---One batch of images stays on the device, since copying it there would take as long as the step.
local function loader(path, device)
  local saved, taken = tp.load(path, { device = "cpu" }), 0
  local batches, images = saved.tokens or saved.labels, saved.images and saved.images:to(device)
  return {
    next = function()
      taken = taken % #batches + 1
      if images then return images, batches[taken]:to(device) end
      return batches[{ taken, 1 }]:to(device), batches[{ taken, 2 }]:to(device)
    end,
  }
end

local function chunked_loss(model, ids, targets)
  return tp.nn.linear_cross_entropy(model:features(ids), model.head.weight, targets)
end

---Gives the first losses and the time of the first, and the function that measures.
function training.prepare(job)
  local model = new_model(job)
  local optimizer = tp.optim.AdamW(model:parameters(), job.adamw)
  local settings = { model = model, optimizer = optimizer, clip = job.clip, accumulate = 1 }
  settings.data = loader(job.batches, job.device)
  local changes = RECIPE_VARIANTS[job.variant]
  local recipe = changes and tp.amp.recipe(arguments.merged(changes, { base = job.precision }))
  if job.variant == "lean" then settings.objective, settings.compile = chunked_loss, { recompute = math.huge } end
  local step = Step.new(settings, tp.precision.setup(recipe or job.precision))
  local findings = { losses = {} }
  for i = 1, CHECKED_STEPS do
    local loss = tp.scope(function() return step:run():item() end)
    assert(loss < math.huge, ("the loss of step %d is %g"):format(i, loss))
    findings.losses[i] = loss
    findings.first_step_at = findings.first_step_at or core.C.tp_clock()
  end
  return findings, function()
    local ms = timing.median_ms(function() step:run() end, job.device)
    return { ms = ms, peak_bytes = tp.memory(job.device).peak }
  end
end

return training
