-- tp.lab.sensitivity, which is `taper sensitivity`: what each rounding of a recipe does alone, and a recipe that spares
-- the worst.
local Experiment = require "taper.lab.experiment"
local Outputs = require "taper.io.outputs"
local Progress = require "taper.internal.progress"
local Subject = require "taper.lab.subject"
local Switches = require "taper.lab.switches"
local amp = require "taper.amp"
local arguments = require "taper.internal.arguments"
local compile = require("taper.compile").compile
local core = require "taper.internal.core"
local files = require "taper.train.files"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local provenance = require "taper.lab.provenance"
local report = require "taper.lab.report"
local setup = require "taper.amp.setup"
local text = require "taper.internal.text"
local tp = require "taper.tensor"
local widen = require "taper.lab.widen"

local raise, merged = core.raise, arguments.merged

local sensitivity = {}

local TOKENS_IN_A_BATCH = 1024

---The command's options.
sensitivity.groups = { Subject.OPTIONS, Subject.DATA, { "Ranking",
  { "precision NAME", "the recipe: a word such as nvfp4, or a .lua file" },
  { "batch N", "sequences in a batch; by default about 1024 tokens", flags.COUNT },
  { "batches N", "batches that each gradient is the mean of", flags.COUNT, default = 2 },
  { "seed S", "of stochastic rounding", flags.WHOLE, default = 0 },
  { "budget X", "the share of the rounded arithmetic that may stay in bfloat16", flags.FRACTION, default = 0.1 },
  { "recipe FILE", "where the recipe goes that keeps the worst products so (default: sensitive.lua)" },
  { "html FILE", "the page (default: sensitivity.html)" },
  { "json FILE", "also write every figure" },
  { "out DIR", "the folder for those three, with their default names" },
  { "top N", "rows of the ranking to print", flags.WHOLE, default = 12 },
  { "quiet", "show no progress" },
} }

-- ---- Measuring ----

---What some rounding does, against full precision.
---@class taper.lab.Effect
---@field loss number the change of the loss
---@field error number the length of the gradient's change, over the gradient's; infinite if it overflowed
---@field cosine number between the two gradients
---@field bias number how much longer the gradient becomes along its true direction: -0.01 is 1% shorter

local function take_batches(loader, count)
  local batches, next_batch = {}, loader:each(count)
  repeat
    local batch = { next_batch() }
    -- A short last batch would be traced apart.
    if batch[1] and (not batches[1] or #batch[1] == #batches[1][1]) then batches[#batches + 1] = batch end
  until not batch[1]
  return batches
end

---Gives a function that returns the mean loss and the summed gradient, as one vector, with the switches as they are.
local function measurer(subject, precision, batches, seed)
  local model, objective = subject.model, Experiment.objective(subject.parts)
  local loss_scale = precision.scaler and precision.scaler:get_scale() or 1
  local pass = compile(function(...)
    local loss, parts = amp.autocast({ dtype = "float32", recipe = precision.recipe }, objective, model, ...), {}
    local scaled = loss * loss_scale
    scaled:backward()
    for _, p in ipairs(model:parameters()) do
      parts[#parts + 1], p.grad = p.grad and p.grad:float():flatten(), nil
    end
    return loss:detach(), tp.cat(parts) / loss_scale
  end, { exact = true })
  local function measure()
    local losses, total = 0, nil
    tp.seed(seed)
    for _, batch in ipairs(batches) do
      local loss, gradient = pass(unpack(batch))
      losses, total = losses + loss:item(), total and total + gradient or gradient
    end
    return losses / #batches, total
  end
  return measure, pass
end

---Gives a function from the switches to turn on to their effect. It works from the difference of the gradients, which
---keeps a cosine of 0.9999999 accurate.
local function comparer(measure, switches)
  local true_loss, truth = tp.scope(measure)
  local length = truth:square():sum():item()
  if not (length > 0 and length < math.huge) then raise("the gradient in full precision is zero or not finite") end
  return function(is_on)
    switches:set(is_on)
    return tp.scope(function()
      local loss, gradient = measure()
      local change = gradient - truth
      local squared, along = change:square():sum():item() / length, (change * truth):sum():item() / length
      local effect = { loss = loss - true_loss, error = squared == squared and math.sqrt(squared) or math.huge }
      effect.cosine, effect.bias = math.min((1 + along) / math.sqrt(1 + 2 * along + squared), 1), along
      if effect.error == math.huge then effect.cosine = 0 end
      return effect
    end)
  end, true_loss
end

local function try_each(switches, effect_of, quiet)
  local rows, count = {}, #switches.list
  local progress = not quiet and Progress.new(io.stderr, count)
  local function close()
    if progress then progress:close() end
  end
  core.finally(close, function()
    for i, switch in ipairs(switches.list) do
      local place = { layer = switch.layer, product = switch.product, operand = switch.operand, position = i }
      rows[i] = merged(effect_of(function(each) return each == switch end), place)
      if progress then progress:show(i, string.format, "operand %d/%d", i, count) end
    end
  end)
  return rows
end

-- ---- Ranking ----

local function worst_first(list)
  table.sort(list, function(a, b) return a.error > b.error or a.error == b.error and a.position < b.position end)
  return list
end

---Groups of switches by a key. Roundings are nearly independent, so a group's error is the root of their squares.
local function grouped(switches, rows, key_of)
  local groups, by_key, counted, total = {}, {}, {}, 0
  for i, switch in ipairs(switches.list) do
    local key, product = key_of(switch), switch.layer .. "\0" .. switch.product
    if not by_key[key] then
      by_key[key] = { layer = switch.layer, products = {}, error = 0, flops = 0, position = i, rows = {} }
      groups[#groups + 1] = by_key[key]
    end
    local group = by_key[key]
    group.error, group.rows[#group.rows + 1] = math.sqrt(group.error ^ 2 + rows[i].error ^ 2), rows[i]
    if not counted[product] then
      counted[product], group.flops, total = true, group.flops + switch.flops, total + switch.flops
      table.insert(group.products, switch.product)
    end
  end
  for _, group in ipairs(groups) do
    group.share, group.flops = group.flops / total, nil
  end
  return worst_first(groups)
end

---Takes the worst products in turn, passing over any that the budget has no room for. A product costs the same whether
---one of its operands is wide or both, so both are kept.
local function choose(products, budget)
  local kept, share = {}, 0
  for _, group in ipairs(products) do
    if group.error > 0 and share + group.share <= budget + 1e-9 then
      share, group.kept, kept[group.layer] = share + group.share, true, kept[group.layer] or {}
      for _, product in ipairs(group.products) do
        table.insert(kept[group.layer], product)
      end
      for _, row in ipairs(group.rows) do
        row.kept = true
      end
    end
  end
  return kept, share
end

---@class taper.lab.Sensitivity
---@field precision string
---@field loss number in full precision
---@field operands table[] an Effect for each, with its `layer`, `product`, `operand` and `kept`; the worst first
---@field products {layer: string, products: string[], error: number, share: number, kept?: boolean}[] likewise
---@field layers {layer: string, error: number, share: number}[] likewise
---@field all taper.lab.Effect of the whole recipe
---@field widened taper.lab.Effect of the recipe that was written
---@field kept table<string, string[]> its products in bfloat16, by layer
---@field share number of the rounded arithmetic that those are
---@field traces integer how often the model was compiled
---@field recipe string the path of that recipe
---@field page string

local function rank(subject, precision, options)
  local length = options.length or math.min(subject.context, TOKENS_IN_A_BATCH)
  local loader = subject:loader(nil, options.batch, math.ceil(TOKENS_IN_A_BATCH / length))
  local switches = Switches.new(precision.recipe)
  local measure, pass = measurer(subject, precision, take_batches(loader, options.batches or 2), options.seed or 0)
  local effect_of, loss = comparer(measure, switches)
  if not switches.list[1] then raise("%s rounds nothing in this model", precision.name) end
  local rows = try_each(switches, effect_of, options.quiet)
  local found = { precision = precision.name, loss = loss, all = effect_of(function() return true end) }
  found.layers = grouped(switches, rows, function(switch) return switch.layer end)
  found.products = grouped(switches, rows, function(switch)
    return switch.layer .. "\0" .. (switch.joined and "" or switch.product)
  end)
  found.kept, found.share = choose(found.products, options.budget or 0.1)
  local is_kept = {}
  for i, switch in ipairs(switches.list) do
    is_kept[switch] = rows[i].kept
  end
  found.widened = effect_of(function(switch) return not is_kept[switch] end)
  for _, groups in ipairs({ found.layers, found.products }) do
    for _, group in ipairs(groups) do
      group.rows = nil
    end
  end
  found.operands, found.traces = worst_first(rows), pass.traces
  return found
end

-- ---- Reports ----

local function effect_cells(first, effect, last)
  return { first[1], first[2], first[3], ("%+.2e"):format(effect.loss), ("%.2f%%"):format(100 * effect.error),
    ("%.6f"):format(effect.cosine), ("%+.2f%%"):format(100 * effect.bias), last or "" }
end

local function ranking(found, top)
  local rows = { { "layer", "product", "operand", "loss change", "gradient error", "cosine", "bias", "" } }
  for i = 1, math.min(top or 12, #found.operands) do
    local row = found.operands[i]
    rows[i + 1] = effect_cells({ row.layer, row.product, row.operand }, row, row.kept and "kept")
  end
  rows[#rows + 1] = effect_cells({ "all of " .. found.precision, "", "" }, found.all)
  rows[#rows + 1] = effect_cells({ "all but those kept", "", "" }, found.widened)
  return rows, "lllrrrrl"
end

local function conclusion(found)
  local count = 0
  for _, products in pairs(found.kept) do
    count = count + #products
  end
  return ("%s keeps %s in bfloat16, %.1f%% of the arithmetic that %s rounds."):format(found.recipe,
    text.count(count, "product"), 100 * found.share, found.precision)
end

---What the command prints.
---@param found taper.lab.Sensitivity
---@param top? integer
---@return string
function sensitivity.text(found, top)
  local rows, alignment = ranking(found, top)
  local layers = { { "layer", "gradient error", "arithmetic" } }
  for i = 1, math.min(top or 12, #found.layers, 5) do
    local each = found.layers[i]
    layers[i + 1] = { each.layer, ("%.2f%%"):format(100 * each.error), ("%.1f%%"):format(100 * each.share) }
  end
  local notes = text.grid("l", { { conclusion(found) }, { "The map of every operand is in " .. found.page } })
  return table.concat({ text.grid(alignment, rows), text.grid("lrr", layers), notes }, "\n\n")
end

local function is_json(path) return fs.read(path, 64):find('^{%s*"all":') ~= nil end

local function outputs_for(options)
  local out = options.out and options.out .. "/" or ""
  options.recipe, options.html = options.recipe or out .. "sensitive.lua", options.html or out .. "sensitivity.html"
  options.json = options.json or options.out and out .. "sensitivity.json"
  if not flags.is_file(options.recipe) then raise("--recipe must end in .lua, for --precision to take it") end
  if fs.kind(options.recipe) == "file" and not widen.is_source(options.recipe) then
    raise("%s is not a recipe that this command wrote; name another file with --recipe", options.recipe)
  end
  for _, path in ipairs({ options.recipe, options.html, options.json }) do
    files.check_writable(path, options.out)
  end
  return Outputs.new({
    { option = "--recipe", path = options.recipe, is_earlier = widen.is_source },
    { option = "--html", path = options.html, is_earlier = report.is_page },
    { option = "--json", path = options.json, is_earlier = is_json },
  })
end

local function write_reports(found, source, options, command)
  fs.write(options.recipe, widen.source(options.precision, found.kept, found.share))
  if options.json then json.save(options.json, merged(found, { model = source, options = options })) end
  local results = { note = conclusion(found) }
  results.rows, results.alignment = ranking(found, options.top)
  local page = { title = "Sensitivity", table = results, sensitivity = found.operands }
  fs.write(options.html, report.page({}, command, found.hardware, page))
end

local function run(source, options, command)
  local precision = setup.setup(options.precision or raise("there is no recipe to try; give --precision"))
  if not precision.recipe then
    raise("%s has no recipe; give one that rounds operands, such as mxfp4", precision.name)
  end
  local outputs = outputs_for(options)
  outputs:spare("--precision", flags.is_file(options.precision) and options.precision or nil)
  local subject = Subject.open(source, options, outputs)
  subject:restore_learned(precision)
  return files.holding({ out = options.out }, function()
    local found = rank(subject, precision, options)
    found.recipe, found.page, found.hardware = options.recipe, options.html, provenance.hardware(options.device)
    write_reports(found, source, options, command)
    return found
  end)
end

---@param source string
---@param given table<string, any>
---@param command? string what was typed, for the page
---@return taper.lab.Sensitivity
function sensitivity.run(source, given, command)
  local options = flags.check("lab.sensitivity", given, sensitivity.groups)
  options.device = flags.device(options.device)
  return Experiment.within(merged(options, { deterministic = true }), run, source, options,
    command or "tp.lab.sensitivity")
end

return sensitivity
