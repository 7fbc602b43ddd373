-- A disk that is really full: a small file system that only the child process sees.
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local support = require "spec.support"

local KERNEL = "print(tp.ones({ 100000 })[1]:item())"

---Fits for `steps`, with more options in place of the %s.
local FIT = [[
  local model = tp.nn.Linear(64, 64)
  local x, options = tp.ones({ 2, 64 }), { %s }
  tp.set_compile(false)
  options.model, options.optimizer, options.quiet = model, tp.optim.SGD(model:parameters()), true
  options.data, options.loss = tp.data.batches({ x, x }, { batch = 2 }), tp.nn.mse_loss
  print("steps", tp.train.fit(options).step)]]

---Runs a script with `kib` KiB of room in the folder $DISK, which is also the Lua variable `disk`.
local function on_small_disk(kib, variables, script)
  local disk = support.folder()
  local line = 'mount -t tmpfs -o size=%dk,mode=700 tmpfs "$DISK" && %s exec "$@"'
  return support.run({ "env", "DISK=" .. disk, "unshare", "-rm", "sh", "-c", line:format(kib, variables), "sh",
    support.command, "-e", "local disk = os.getenv('DISK') " .. script })
end

describe("a full disk", function()
  local ADVICE = "the disk is full %(No space left on device%); free some space or write elsewhere"

  it("under the log costs a warning, not the run", function()
    local output, status = support.taper("-e", FIT:format("steps = 3, log = '/dev/full'"))
    assert.matches("^taper: warning: the log /dev/full is losing lines: " .. ADVICE .. "\nsteps\t3\n$", output)
    assert.equal(0, status)
  end)

  if select(2, support.run({ "unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", "/tmp" })) ~= 0 then
    return pending("elsewhere: this system lets no user mount a file system")
  end

  it("under the kernel cache costs a warning, and leaves no draft", function()
    local output = on_small_disk(4, 'TAPER_CACHE_DIR="$DISK"', KERNEL .. " print(#require('taper.io.fs').list(disk))")
    assert.matches("^taper: warning: [^\n]*kernel cache [^\n]*No space[^\n]*set TAPER_CACHE_DIR[^\n]*\n1\n0\n$", output)
  end)

  it("under TMPDIR is not taken for a fault in the source, wherever the compiler stops", function()
    local script = "print(pcall(function() " .. KERNEL .. " end)) print(#require('taper.io.fs').list(disk))"
    local variables, refusals = 'TMPDIR="$DISK" TAPER_CACHE_DIR=' .. support.folder() .. "/cache", 0
    for kib = 4, 256, 8 do
      local output = on_small_disk(kib, variables, script)
      if output == "1\ntrue\n0\n" then break end
      assert.matches("^false\t[^\n]*%(No space left on device%): free some space, or set TMPDIR\n0\n$", output)
      refusals = refusals + 1
    end
    assert.is_true(refusals > 1 and refusals < 32)
  end)

  it("under tp.save says what to do, and keeps the old file", function()
    local output = on_small_disk(16, "", [[
      tp.save(disk .. "/w.safetensors", { w = tp.tensor({ 7 }) })
      print(pcall(tp.save, disk .. "/w.safetensors", { w = tp.empty({ 8000 }) }))
      print(tp.load(disk .. "/w.safetensors").w:item(), #require("taper.io.fs").list(disk))]])
    assert.matches("w.safetensors: " .. ADVICE .. "\n7\t1\n$", output)
  end)

  it("under a checkpoint is a warning on the way, and an error at the end", function()
    local output, status = on_small_disk(8, "", FIT:format("steps = 2, save_every = 1, out = disk"))
    local cause = "[^\n]*checkpoint.safetensors: " .. ADVICE .. "\n"
    assert.matches("^taper: warning: step 1 was not saved: " .. cause .. "taper: " .. cause, output)
    assert.equal(1, status)
  end)

  it("under TensorBoard costs a warning, not the run", function()
    local output = on_small_disk(4, "", FIT:format("steps = 60, tensorboard = disk"))
    assert.matches("^taper: warning: TensorBoard gets no more [^\n]*" .. ADVICE .. "\nsteps\t60\n$", output)
  end)

  it("is noticed late in a run too, when the loop is compiled", function()
    local output = on_small_disk(256, "", FIT:format("steps = 4000, log = disk .. '/log', tensorboard = disk"))
    assert.matches("is losing lines", output)
    assert.matches("TensorBoard gets no more", output)
  end)

  it("does not spoil the log's lines once there is room again", function()
    local copy = support.folder() .. "/log"
    local options = [[steps = 90, log = disk .. "/log",
      on_record = function(record) if record.step == 80 then os.remove(disk .. "/filler") end end]]
    local output = on_small_disk(12, "", ([[local fs = require "taper.io.fs"
      fs.write(disk .. "/filler", ("x"):rep(8192)) %s
      fs.write(%q, fs.read(disk .. "/log"))]]):format(FIT:format(options), copy))
    assert.matches("is losing lines", output)
    local logged = {}
    for line in fs.read(copy):gmatch("[^\n]+") do
      logged[(json.parse(line) or { step = "cut" }).step] = true
    end
    assert.same({ true, nil, true, true }, { logged[1], logged[80], logged[81], logged[90] })
  end)
end)
