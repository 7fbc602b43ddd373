local fs = require "taper.io.fs"
local launch = require "spec.mpi.launch"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

-- usage: DEVICE OUT [VICTIM FRACTION]   That rank is killed after its third step, by that fraction of the time from one
-- step to the next. Every step saves. With no fraction, a limit on the size of files kills it as it writes its share.
local JOB = [[
local ffi, tp = require "ffi", require "taper"
ffi.cdef "unsigned ualarm(unsigned microseconds, unsigned interval); int pause(void); int setrlimit(int, uint64_t *);"
local FILE_SIZE = 1
local device, out, victim, fraction = ...
local times = {}
local function on_record()
  if tp.dist.rank() ~= tonumber(victim or "") then return end
  table.insert(times, require("taper.internal.core").C.tp_clock())
  if #times == 3 and fraction then ffi.C.ualarm(1 + math.min(times[3] - times[2], 0.9) * 1e6 * fraction, 0) end
  if #times == 3 and not fraction then ffi.C.setrlimit(FILE_SIZE, ffi.new("uint64_t[2]", 2000, 2000)) end
  if #times == 5 then ffi.C.pause() end
end
tp.set_default_device(device)
tp.deterministic(true)
tp.seed(1)
local model = tp.dist.build(require "taper.models.gpt", "tiny", { layers = 1, width = 16, context = 8, dropout = 0.1 })
tp.train.fit({
  model = model,
  data = tp.data.windows(tp.data.open("docs/layers.md"), { batch = 2, length = 8 }),
  optimizer = tp.optim.AdamW(model:parameters(), { lr = 1e-2 }),
  shard = "weights",
  precision = "fp8-delayed",
  steps = 22,
  log = out .. ".log",
  out = out,
  save_every = 1,
  resume = require("taper.io.fs").stat(out .. "/checkpoint.safetensors") and out,
  on_record = on_record,
})
]]

-- A kill just before a file takes its name leaves a draft, which stays for a minute.
local function files_in(folder)
  local names = {}
  for _, name in ipairs(fs.list(folder)) do
    if not name:find("^%.taper%-.*%.tmp$") then names[#names + 1] = name end
  end
  return names
end

testing.each_device(function(device)
  for ranks = 2, device == "cpu" and 4 or 2 do
    it(("a sharded run of %d ranks that are killed at random moments loses nothing"):format(ranks), function()
      local folder, job = support.folder(), support.file("job.lua", JOB)
      local whole, killed, step = folder .. "/whole", folder .. "/killed", 0
      launch.succeed(ranks, JOB, device, whole)
      local function kill(...)
        local output, status = launch.taper(ranks, job, device, killed, ...)
        assert.is_true(status ~= 0 and status ~= 124, output)
        local saved = tp.train.checkpoint_header(killed).step
        assert.is_true(saved >= step + 2, output)
        step = saved
      end
      kill(1)
      assert.is_true(#files_in(killed) > #files_in(whole), "no save was cut short")
      math.randomseed(ranks)
      for _, victim in ipairs({ ranks - 1, 0, 1 }) do
        kill(victim, math.random())
      end
      launch.succeed(ranks, JOB, device, killed)
      assert.identical(launch.losses(killed .. ".log"), launch.losses(whole .. ".log"))
      for rank = 0, ranks - 1 do
        local name = ("/checkpoint-22-rank-%d-of-%d.safetensors"):format(rank, ranks)
        local got = tp.load(killed .. name)
        for key, want in pairs(tp.load(whole .. name)) do
          local same, difference = pcall(testing.identical, got[key], want)
          assert(same, ("%s: %s"):format(key, difference))
        end
        assert.is_true(fs.read(killed .. name) == fs.read(whole .. name))
      end
      assert.same(files_in(whole), files_in(killed))
    end)
  end
end)
