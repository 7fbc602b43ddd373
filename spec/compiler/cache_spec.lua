local fs = require "taper.io.fs"
local support = require "spec.support"

local SCRIPT = "print(tp.compile(function(x) return (x * 3 + 1):relu() end)(tp.ones({ 100000 }))[1]:item())"

---A compiler that leaves a line in `calls` each time it runs.
local function counting_compiler()
  local path = support.file("cc", '#!/bin/sh\necho >> "$0.calls"\nexec cc "$@"\n')
  support.run({ "chmod", "+x", path })
  return path, function() return fs.kind(path .. ".calls") and #fs.read(path .. ".calls") or 0 end
end

local function command(cache, compiler)
  return { "env", "TAPER_CACHE_DIR=" .. cache, "CC=" .. (compiler or "cc"), support.command, "-e", SCRIPT }
end

local function run(...) return (support.run(command(...))) end

local function private_folder()
  local folder = support.folder()
  support.run({ "chmod", "700", folder })
  return folder
end

describe("the kernel cache", function()
  local cache, compiler, calls, kernels

  lazy_setup(function()
    cache, compiler, calls = support.folder() .. "/new/cache", counting_compiler()
    assert.equal("4\n", run(cache, compiler))
    kernels = calls()
  end)

  it("is private to the user", function()
    assert.is_true(kernels > 0)
    assert.equal(kernels, #fs.list(cache))
    assert.equal("700\n600\n", (support.run({ "stat", "-c", "%a", cache, fs.files(cache)[1] })))
  end)

  it("starts no compiler when it is warm", function()
    local before = calls()
    assert.equal("4\n", run(cache, compiler))
    assert.equal(before, calls())
  end)

  local DAMAGES = {
    truncated = function(bytes) return bytes:sub(1, 5000) end,
    empty = function() return "" end,
    ["wrong in one bit"] = function(bytes)
      return bytes:sub(1, 4200) .. string.char(bit.bxor(bytes:byte(4201), 1)) .. bytes:sub(4202)
    end,
  }
  for name, damage in pairs(DAMAGES) do
    it("compiles an entry again if it is " .. name, function()
      local entry, before = fs.files(cache)[1], calls()
      local bytes = fs.read(entry)
      local file = fs.open(entry, "wb")
      file:write(damage(bytes))
      file:close()
      assert.equal("4\n4\n", run(cache, compiler) .. run(cache, compiler))
      assert.equal(before + 1, calls())
    end)
  end

  it("does not load an entry that others could have changed", function()
    local before = calls()
    support.run({ "chmod", "o+w", fs.files(cache)[1] })
    assert.equal("4\n", run(cache, compiler))
    assert.equal(before + 1, calls())
  end)

  it("keeps the work of different compilers apart", function()
    local other, other_calls = counting_compiler()
    assert.equal("4\n", run(cache, other))
    assert.equal(kernels, other_calls())
  end)

  it("serves 16 processes that start on it empty", function()
    local folder = private_folder()
    local script = 'for i in $(seq 16); do "$@" & done; wait'
    assert.equal(("4\n"):rep(16), (support.run({ "sh", "-c", script, "sh", unpack(command(folder)) })))
    assert.equal(kernels, #fs.list(folder))
  end)

  it("works with one warning where it cannot write", function()
    local read_only = private_folder()
    support.run({ "chmod", "500", read_only })
    for _, folder in ipairs({ read_only, support.file("plain", "") .. "/cache" }) do
      assert.matches("^taper: warning: cannot write to the kernel cache [^\n]*TAPER_CACHE_DIR[^\n]*\n4\n$", run(folder))
    end
    assert.same({}, fs.list(read_only))
  end)

  it("is refused if others can write to it, or to a folder above it", function()
    local folder = private_folder()
    support.run({ "chmod", "g+w", folder })
    assert.matches("other users can write to " .. folder, run(folder), 1, true)
    support.run({ "chmod", "777", folder })
    assert.matches("other users can write to " .. folder .. ".", run(folder .. "/inner"), 1, true)
  end)

  it("is refused if it is another user's", function()
    local folder = private_folder()
    if select(2, support.run({ "chown", "12345", folder })) ~= 0 then return pending("only root can give it away") end
    assert.matches("other users can write to .*chmod go%-w.*set TAPER_CACHE_DIR", run(folder))
  end)

  it("loses the drafts that killed processes left", function()
    local folder = private_folder()
    support.run({ "touch", "-d", "2 minutes ago", folder .. "/draft-aB3dE9" })
    assert.equal("4\n", run(folder))
    assert.equal(kernels, #fs.list(folder))
  end)

  it("takes names with quotes and spaces as they are", function()
    local folder = support.folder() .. [[/a "b" $(c) 'd';]]
    assert.equal("4\n", (support.run({ "env", "TMPDIR=" .. folder, unpack(command(folder)) })))
    assert.equal(kernels, #fs.list(folder))
  end)
end)

describe("the C compiler", function()
  it("is named when it is missing or cannot start, with what to do", function()
    local advice, broken = ": install gcc or clang, or set CC", support.file("cc", "#!/no/such/shell")
    assert.matches("a C compiler, and 'no%-such%-cc' was not found" .. advice, run(private_folder(), "no-such-cc"))
    support.run({ "chmod", "+x", broken })
    assert.matches("cannot start the C compiler .*" .. advice, run(private_folder(), broken))
  end)

  it("says what to do when it has no folder to work in", function()
    local output = support.run({ "env", "TMPDIR=/no/such/folder", unpack(command(private_folder())) })
    assert.matches("cannot compile a kernel in /no/such/folder .*set TMPDIR", output)
  end)

  it("gets every word of CC, or says that it is too long", function()
    assert.matches("could not compile", run(private_folder(), "cc" .. (" -w"):rep(100) .. " -Dvoid=123"))
    assert.matches("CC is longer than 1023 bytes", run(private_folder(), "cc" .. (" -w"):rep(400)))
  end)

  it("fails with its log and the source", function()
    local output = run(private_folder(), "cc -Dvoid=123")
    assert.matches("could not compile .*error.*The source:\n   1  ", output)
  end)
end)
