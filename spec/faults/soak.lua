-- Trains for many steps with a log, validation and checkpoints, and fails if host or device memory grew after the first
-- tenth of them. Only fit's own list of losses may. The driver's figure needs the GPU to itself.
local argparse = require "argparse"
local ffi = require "ffi"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"

ffi.cdef [[
struct soak_heap { size_t arena, ordblks, smblks, hblks, mapped, usmblks, fsmblks, used, fordblks, keepcost; };
struct soak_heap mallinfo2(void);
]]

local parser = argparse("taper spec/faults/soak.lua")
parser:option("--device", "Where to train", "cpu")
parser:option("--steps", "A multiple of 10", "20000"):convert(tonumber)
parser:option("--precision", "As for taper train", "hif8")
local options = parser:parse()

local KIB, BYTES_A_LOSS = 1024, 200
local tenth = options.steps / 10
local KINDS = { "tensors", "reserved", "driver", "malloc", "lua", "resident" }
local ALLOWED = { malloc = 256 * KIB, lua = BYTES_A_LOSS * options.steps + 256 * KIB }
ALLOWED.resident = 2 * ALLOWED.lua + 4096 * KIB -- the collector lets its heap double

local function sample(step)
  core.collect()
  local tensors, heap = tp.memory(), ffi.C.mallinfo2()
  local card = options.device ~= "cpu" and tp.cuda.properties(options.device)
  local bytes = {
    tensors = tensors.live,
    reserved = tensors.reserved,
    driver = card and card.total_bytes - card.free_bytes or 0,
    malloc = tonumber(heap.used + heap.mapped),
    lua = collectgarbage("count") * KIB,
    resident = fs.read("/proc/self/status", 8192):match("VmRSS:%s*(%d+)") * KIB,
  }
  io.write(("step %6d"):format(step))
  for _, kind in ipairs(KINDS) do
    io.write(("  %s %.0f KiB"):format(kind, bytes[kind] / KIB))
  end
  print()
  return bytes
end

tp.set_default_device(options.device)
local model, folder, samples = tp.models.GPT("tiny", { dropout = 0.1 }), support.folder(), {}
local training, validation = tp.data.open("docs"):split(0.05)
local windows = { batch = 16, length = 128 }
local result = tp.train.fit({
  model = model,
  data = tp.data.windows(training, windows),
  optimizer = tp.optim.AdamW(model:parameters(), { lr = 1e-3 }),
  steps = options.steps,
  precision = options.precision,
  clip = 1,
  validation = tp.data.windows(validation, windows),
  eval_every = tenth / 2,
  out = folder,
  save_every = tenth / 2,
  log = folder .. "/log.jsonl",
  quiet = true,
  on_record = function(record)
    if record.step % tenth == 0 then samples[#samples + 1] = sample(record.step) end
  end,
})
support.clean_up()

print(("the loss went from %.3f to %.3f"):format(result.history[1].loss, result.history[options.steps].loss))
for _, kind in ipairs(KINDS) do
  local growth = samples[#samples][kind] - samples[1][kind]
  assert(growth <= (ALLOWED[kind] or 0), ("%s grew by %.0f bytes"):format(kind, growth))
end
