-- Streams text into token shards. This process reads the files and writes the shards, and workers tokenize.
-- After each shard the manifest records where the next one starts: a file, a part in it, and tokens to skip from there.
-- Parts do not depend on the number of workers, so the shards are the same however often the work is stopped.
local ffi = require "ffi"
local Outputs = require "taper.io.outputs"
local Progress = require "taper.internal.progress"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local format = require "taper.internal.text"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local parts = require "taper.data.parts"
local shards = require "taper.data.shards"
local sources = require "taper.data.sources"
local stream = require "taper.data.stream"
local text = require "taper.data.text"
local workers = require "taper.data.workers"

local C, raise = core.C, core.raise

local tokenize = {}

-- Sizes in bytes of text. BLOCK and PART decide what a recorded position means, so the manifest holds them.
local BLOCK, PART, LARGEST_JOB, IN_FLIGHT = 2 ^ 22, 2 ^ 17, 2 ^ 22, 2 ^ 23
local MOST_WORKERS = 32 -- by default. Each costs memory, and one reader cannot feed more
local PART_OVERHEAD = 256 -- what a part costs beside its text, so that a job of short ones stays small too
local SAMPLED = 2 ^ 16
local SPLITS = { "validation", "train" }

---The folder that holds the shards of one source of a mixture.
---@param out string
---@param number integer
---@return string
function tokenize.source_folder(out, number) return ("%s/source_%d"):format(out, number) end

-- ---- What a run is made from ----

local function checksum(sum, bytes) return stream.crc32(sum, bytes, #bytes) end

---For each file, a checksum of the sizes and both ends of the files up to it, and the bytes before it. A pipe cannot be
---read twice, so it never matches an earlier one.
local function survey(files)
  local sums, starts, sum = {}, { 0 }, 0
  for i, path in ipairs(files) do
    local info = fs.stat(path)
    if not info then fs.open(path):close() end
    sum = checksum(sum, assert(info).kind ~= "file" and tostring(C.tp_clock()) or file.reading(path, function(source)
      local count = math.min(source.size, SAMPLED)
      return source.size .. source:read(0, count) .. source:read(source.size - count, count)
    end))
    sums[i], starts[i + 1] = sum, starts[i] + assert(info).size
  end
  return { files = files, sums = sums, starts = starts }
end

local function new_manifest(settings)
  local tokenizer, sum = settings.tokenizer, 0
  local files = tokenizer and tokenizer.files or {}
  for _, name in ipairs(arguments.sorted_keys(files)) do
    sum = checksum(sum, files[name])
  end
  return {
    format = "taper shards", version = 1, done = false, block = BLOCK, part = PART,
    field = settings.field, encoding = settings.encoding, shard_tokens = settings.shard_tokens,
    tokenizer = tokenizer and sum, vocab = tokenizer and tokenizer.size or 256,
    eos = tokenizer and tokenizer.eos,
  }
end

local function save(folder, manifest) json.save(folder .. "/" .. shards.MANIFEST, manifest) end

local function shard_path(folder, split, number) return ("%s/%s_%06d.bin"):format(folder, split, number) end

local function refuse_change(folder, what)
  file.refuse(folder, "its shards were made with other %s; go back to that, or choose another folder", what)
end

local function check_place(folder, split, place, input)
  for _, key in ipairs({ "shards", "tokens", "file", "part", "skip" }) do
    arguments.integer(folder .. "/" .. shards.MANIFEST, key, place[key])
  end
  if input.sums[place.done and #input.files or place.file] ~= place.checksum then refuse_change(folder, "data") end
  for number = 0, place.shards - 1 do
    local path = shard_path(folder, split, number)
    if not fs.kind(path) then file.refuse(path, "the shard is gone; restore it, or choose another folder") end
  end
end

---The manifest to go on from. Files that an unfinished run has not reached may change, so a damaged one can be mended.
local function resumed(folder, settings, inputs)
  local manifest, before = new_manifest(settings), shards.manifest(folder)
  if before and before.weights then refuse_change(folder, "data, a mixture") end
  if not (before and (before.train or before.validation)) then return manifest end
  for _, key in ipairs({ "tokenizer", "vocab", "eos", "field", "encoding", "shard_tokens", "block", "part" }) do
    if before[key] ~= manifest[key] then refuse_change(folder, ("settings (%s)"):format(key)) end
  end
  for _, split in ipairs(SPLITS) do
    manifest[split] = before[split]
    if before[split] then check_place(folder, split, before[split], inputs[split]) end
  end
  return manifest
end

-- ---- One split ----

---Calls `submit(list of parts, where the first lies, bytes of the files read)` for the text from a position on.
local function each_job(run, source, input, from, submit)
  local limit = math.max(PART, math.min(LARGEST_JOB, IN_FLIGHT / run.settings.workers))
  local job, size, start, number, count, read = {}, 0, nil, from.file, 0, 0
  local function flush()
    if job[1] then submit(job, start, read) end
    job, size, start = {}, 0, nil
  end
  local cut = parts.cutter(run.settings.tokenizer, PART, function(part)
    count = count + 1
    if number == from.file and count < from.part then return end
    job[#job + 1], size, start = part, size + #part.text + PART_OVERHEAD, start or { file = number, part = count }
    if size >= limit then flush() end
  end)
  local files = table.move(input.files, from.file, #input.files, 1, {})
  text.each(source, files, run.settings, run.found, function(document, more, index, bytes)
    if from.file + index - 1 ~= number then number, count = from.file + index - 1, 0 end
    read = input.starts[number] + bytes
    cut(document, more, input.files[number])
  end)
  flush()
end

local function write_split(run, plan, split)
  local settings, manifest, input, writer = run.settings, plan.manifest, plan.inputs[split], nil
  local from = manifest[split] or { shards = 0, tokens = 0, file = 1, part = 1, skip = 0 }
  local place, skip, encode = from, from.skip, parts.encoder(settings.tokenizer)

  local function record(changes)
    if writer then
      writer:commit()
      changes.shards, changes.tokens, writer = place.shards + 1, place.tokens + writer.count, nil
    end
    place = arguments.merged(place, changes)
    place.checksum, manifest[split] = input.sums[place.done and #input.files or place.file], place
    save(plan.folder, manifest)
  end

  local function write(result, start)
    local ids, count = ffi.cast("const int32_t *", result), #result / 4
    local at = math.min(skip, count)
    skip, run.tokens = skip - at, run.tokens + count - at
    while at < count do
      writer = writer or shards.writer(shard_path(plan.folder, split, place.shards), manifest.vocab)
      local length = math.min(count - at, settings.shard_tokens - writer.count)
      writer:append(ids + at, length)
      at = at + length
      if writer.count == settings.shard_tokens then record({ file = start.file, part = start.part, skip = at }) end
    end
  end

  local function discard()
    if writer then writer:discard() end
  end

  core.finally(discard, function()
    workers.run(settings.workers, function(submit)
      each_job(run, plan.source, input, from, function(job, start, read)
        submit(function()
          local ids = {}
          for i, part in ipairs(job) do
            ids[i] = encode(part)
          end
          return table.concat(ids)
        end, function(result)
          write(result, start)
          run.show(read)
        end)
      end)
    end)
    local is_empty = not writer and place.tokens == 0
    if split == "train" and is_empty then raise("%s: there is no text in it", plan.source.path) end
    if split == "train" and plan.is_last then text.check_used(run.path, settings, run.found) end
    record({ done = true })
  end)
end

-- ---- The run ----

local function plan_source(path, folder, settings)
  local source = sources.find(path, settings.exclude)
  if shards.among(source.files) then file.refuse(path, "it holds token shards already") end
  if not source.train[1] then raise("%s: there is no text in it", path) end
  local inputs = { train = survey(source.train), validation = survey(source.validation) }
  return { source = source, folder = folder, inputs = inputs, manifest = resumed(folder, settings, inputs) }
end

local function bytes_of(input) return input.starts[#input.starts] end

local function write_all(path, plans, settings)
  local run, total, done = { path = path, settings = settings, found = {}, tokens = 0 }, 0, 0
  local result = { tokens = 0, validation_tokens = 0, shards = 0 }
  for _, plan in ipairs(plans) do
    total = total + bytes_of(plan.inputs.train) + bytes_of(plan.inputs.validation)
    local has_begun = plan.manifest.train or plan.manifest.validation
    if has_begun then run.found = { records = true, decoded = true } end -- perhaps in files that are done
  end
  local progress, started = Progress.new(io.stderr, math.max(total, 1)), C.tp_clock()
  local function describe(read)
    local share = total > 0 and ("%s of %s  "):format(format.bytes(read), format.bytes(total)) or ""
    local rate = run.tokens / (C.tp_clock() - started)
    return ("%s%s tokens  %s/s"):format(share, format.short(run.tokens), format.short(rate))
  end
  function run.show(read)
    if not settings.quiet then progress:show(done + read, describe, done + read) end
  end

  core.finally(function() progress:close() end, function()
    for i, plan in ipairs(plans) do
      local manifest = plan.manifest
      plan.is_last = i == #plans
      fs.mkdir(plan.folder)
      save(plan.folder, manifest)
      for _, split in ipairs(SPLITS) do
        if plan.inputs[split].files[1] and not (manifest[split] or {}).done then write_split(run, plan, split) end
        done = done + bytes_of(plan.inputs[split])
        result.shards = result.shards + (manifest[split] and manifest[split].shards or 0)
      end
      manifest.done = true
      save(plan.folder, manifest)
      result.tokens = result.tokens + manifest.train.tokens
      result.validation_tokens = result.validation_tokens + (manifest.validation and manifest.validation.tokens or 0)
    end
  end)
  return result
end

---Refuses a folder with anything in it but an earlier run. Gives an `exclude` that also leaves out the folder's files.
local function claim(out, exclude)
  local is_stream, own = Outputs.new({}):own(), {}
  local is_earlier = shards.manifest(out)
  for _, path in ipairs(fs.files(out)) do
    if not (is_earlier or is_stream(path)) then
      file.refuse(out, "it holds other files, such as %s; the shards need a folder of their own", path)
    end
    own[assert(fs.stat(path)).id] = true
  end
  return function(path) return own[assert(fs.stat(path)).id] or is_stream(path) or exclude ~= nil and exclude(path) end
end

local function run_held(path, out, settings)
  settings.exclude, settings.block = claim(out, settings.exclude), BLOCK
  local paths, weights = sources.mixture(path)
  if not paths then return write_all(path, { plan_source(path, out, settings) }, settings) end
  local plans, before = {}, shards.manifest(out) or {}
  if before.train or before.validation or #(before.weights or {}) > #paths then refuse_change(out, "data") end
  for i, each in ipairs(paths) do
    plans[i] = plan_source(each, tokenize.source_folder(out, i), settings)
  end
  local manifest = { format = "taper shards", version = 1, weights = weights, done = false }
  save(out, manifest)
  local result = write_all(path, plans, settings)
  save(out, arguments.merged(manifest, { done = true }))
  return result
end

---@class taper.TokenizeOptions: taper.TextOptions
---@field tokenizer? taper.Tokenizer without one, the tokens of a text are its bytes
---@field shard_tokens? integer in each shard but the last; 100,000,000 by default
---@field workers? integer processes that tokenize; by default one for each core, up to 32
---@field quiet? boolean show no progress

---Streams the text that tp.data.open reads at `path` into token shards in the folder `out`, on all cores and in bounded
---memory. After a kill, the same call goes on from the last whole shard.
---@param path string
---@param out string a new or empty folder, or that of an earlier call
---@param options? taper.TokenizeOptions
---@return {tokens: integer, validation_tokens: integer, shards: integer}
function tokenize.run(path, out, options)
  local op = "data.tokenize"
  local defaults = { tokenizer = arguments.optional("table"), shard_tokens = 1e8, quiet = false }
  defaults.workers = math.min(C.tp_thread_count(), MOST_WORKERS)
  local settings = arguments.options(op, options, arguments.merged(text.DEFAULTS, defaults))
  arguments.positive(op, "workers", settings.workers)
  if arguments.positive(op, "shard_tokens", settings.shard_tokens) >= 2 ^ 31 then
    raise("%s: a shard holds fewer than 2^31 tokens, not %d", op, settings.shard_tokens)
  end
  if settings.tokenizer then arguments.positive(op, "the tokenizer's size", settings.tokenizer.size) end
  file.path(op, path)
  fs.mkdir(file.path(op, out))
  return fs.holding(out, run_held, path, out, settings)
end

return tokenize
