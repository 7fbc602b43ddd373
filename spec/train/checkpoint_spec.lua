local fs = require "taper.io.fs"
local json = require "taper.io.json"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local SIGHUP, SIGINT, SIGKILL, SIGUSR1, SIGTERM = 1, 2, 9, 10, 15

local function command(settings)
  local line = support.join({ support.command, "spec/train/fixtures/run.lua", json.encode(settings) })
  return "env --default-signal=HUP " .. line
end

local function run(settings, expected)
  local output, status = support.run(command(settings))
  assert.equal(expected or 0, status, output)
  return output
end

local function path(folder) return folder .. "/checkpoint.safetensors" end
local function same_bytes(a, b) assert.is_true(fs.read(path(a)) == fs.read(path(b)), "the checkpoints differ") end
local function saved_step(folder) return tp.train.checkpoint_header(folder).step end

describe("a checkpoint", function()
  testing.each_device(function(device)
    for _, case in ipairs({ { "fp8-delayed" }, { "fp8-delayed", true }, { "hif8" } }) do
      local precision, eager = unpack(case)
      it("resumes in a new process to the same bytes, in " .. precision .. (eager and ", eager" or ""), function()
        local whole, halves = support.folder(), support.folder()
        run({ out = whole, precision = precision, device = device, eager = eager })
        run({ out = halves, precision = precision, device = device, eager = eager, stop_at = 10 })
        assert.is_true(tp.train.checkpoint_header(halves).skipped > 0)
        run({ out = halves, precision = precision, device = device, eager = eager, resume = halves, eval_every = 3 })
        same_bytes(whole, halves)
      end)
    end
  end)

  describe("of a run that was disturbed", function()
    local unbroken
    lazy_setup(function()
      unbroken = support.folder()
      run({ out = unbroken })
    end)

    for name, signal in pairs({ ["Ctrl-C"] = SIGINT, SIGTERM = SIGTERM, SIGHUP = SIGHUP, SIGUSR1 = SIGUSR1 }) do
      it("is saved on " .. name, function()
        local folder = support.folder()
        assert.matches("saved step 7", run({ out = folder, signal = signal, signal_at = 7 }, 128 + signal))
        run({ out = folder, resume = folder })
        same_bytes(unbroken, folder)
      end)
    end

    it("is not stopped by a hang-up that nohup ignores", function()
      local folder = support.folder()
      support.succeed((command({ out = folder, signal = SIGHUP, signal_at = 7 }):gsub("default", "ignore", 1)))
      same_bytes(unbroken, folder)
    end)

    it("is saved when on_record fails", function()
      local folder = support.folder()
      assert.matches("cannot convert", run({ out = folder, signal = "no number", signal_at = 7 }, 1))
      run({ out = folder, resume = folder })
      same_bytes(unbroken, folder)
    end)

    it("goes on after a kill, with each step once in the log", function()
      local folder, steps = support.folder(), {}
      local log = folder .. "/log"
      run({ out = folder, log = log, save_every = 5, signal = SIGKILL, signal_at = 13 }, 128 + SIGKILL)
      assert.equal(10, saved_step(folder))
      fs.write(log, fs.read(log) .. '{"step":')
      run({ out = folder, log = log, resume = folder })
      for line in fs.read(log):gmatch("[^\n]+") do
        steps[#steps + 1] = json.decode(line).step
      end
      assert.same(tp.arange(1, 21):totable(), steps)
      same_bytes(unbroken, folder)
    end)

    -- A limit on the size of files, in blocks of 512 bytes, strikes in the middle of the write: as a fatal signal, or,
    -- with that ignored, as the error of a full disk.
    it("stays whole when a save is killed, or runs out of room, at any point", function()
      local folder = support.folder()
      run({ out = folder, stop_at = 10 })
      local before, resume = fs.read(path(folder)), command({ out = folder, resume = folder })
      for _, blocks in ipairs({ 0, 1, math.floor(#before / 1024), math.floor((#before - 1) / 512) }) do
        assert.is_true(select(2, support.run(("(ulimit -c 0; ulimit -f %d; %s; exit $?)"):format(blocks, resume))) > 0)
        local output, status = support.run(("(trap '' XFSZ; ulimit -f %d; %s)"):format(blocks, resume))
        assert.equal(1, status)
        assert.matches("checkpoint.safetensors: .*File too large", output)
        assert.is_true(before == fs.read(path(folder)))
        assert.same({ "checkpoint.safetensors" }, fs.list(folder))
      end
    end)

    it("is not overwritten by a fresh run", function()
      assert.matches("holds a checkpoint already", run({ out = unbroken }, 1))
    end)

    it("is refused with the cause when it does not fit, or is damaged or too new", function()
      assert.matches("no checkpoint to resume in", run({ resume = support.folder() }, 1))
      assert.matches("trained in bf16, not fp16", run({ resume = unbroken, precision = "fp16" }, 1))
      assert.matches("checkpoint.safetensors: .*32", run({ resume = unbroken, width = 32 }, 1))
      local bytes = fs.read(path(unbroken))
      for cause, damaged in pairs({
        ["checkpoint.safetensors: "] = bytes:sub(1, -2),
        ["format version 9"] = bytes:gsub('(\\"version\\":)1', "%19"),
        ["header is damaged"] = bytes:gsub('(\\"step\\":)20', "%1-2"),
        ["not a checkpoint"] = bytes:gsub('"checkpoint"', '"checkpoinx"'),
      }) do
        assert.error_matches(function() saved_step(support.folder({ ["checkpoint.safetensors"] = damaged })) end, cause)
      end
    end)
  end)
end)
