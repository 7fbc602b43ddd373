local fs = require "taper.io.fs"
local http = require "taper.io.http"
local support = require "spec.support"
local tp = require "taper"

local suite = http.available() and describe or pending

suite("downloading from the hub", function()
  local served, server, endpoint, home

  setup(function()
    served = support.folder({ ["large.safetensors"] = ("x"):rep(2 ^ 20) })
    local model = tp.models.GPT({ vocab = 8, context = 4, layers = 1, width = 8, heads = 1 })
    tp.models.save(served, model, { max_shard_size = 2000 })
    server =
      assert(io.popen(("%s spec/io/mock_hub.lua %s"):format(support.quote(support.command), support.quote(served))))
    endpoint = "http://127.0.0.1:" .. server:read("*l")
  end)

  teardown(function()
    http.send({ url = endpoint .. "/quit", seconds = 5 })
    server:close()
  end)

  before_each(function()
    home = support.folder()
    fs.write(served .. "/log", "")
  end)

  ---In a process that knows only the mock.
  local function command(code, ...)
    local words = { "env", "-i", "PATH=" .. os.getenv("PATH"), "HOME=" .. home, "HF_ENDPOINT=" .. endpoint, ... }
    for _, word in ipairs({ support.command, "-e", code }) do
      words[#words + 1] = word
    end
    return words
  end

  local function fetching(model, name)
    return ("io.write(#io.open(require('taper.io.hub').open(%q, 'main'):need(%q)):read('*a'))"):format(model, name)
  end

  local function fetch(model, name, ...) return (support.run(command(fetching(model, name), ...))) end

  local function says(text, output) assert.truthy(output:find(text, 1, true), output) end

  it("fills the standard cache with a sharded model, and then asks nothing more", function()
    local load = command("print(tp.models.load('plain/m'):num_parameters())")
    assert.equal("984\n", (support.run(load)))
    local cache = home .. "/.cache/huggingface/hub/models--plain--m"
    local commit = fs.read(cache .. "/refs/main")
    assert.equal(("c"):rep(40), commit)
    assert.equal(
      "../../blobs/configjson\n",
      (support.run({ "readlink", cache .. "/snapshots/" .. commit .. "/config.json" }))
    )
    assert.equal("file", fs.kind(cache .. "/.no_exist/" .. commit .. "/model.safetensors"))
    local asked = fs.read(served .. "/log")
    assert.equal("984\n", (support.run(load)))
    assert.equal(asked, fs.read(served .. "/log"))
  end)

  it("follows HF_HOME, a renamed model and a token", function()
    local size = tostring(fs.stat(served .. "/config.json").size)
    assert.equal(size, fetch("moved/m", "config.json", "HF_HOME=" .. home .. "/elsewhere"))
    assert.equal("folder", fs.kind(home .. "/elsewhere/hub/models--moved--m"))
    says("HF_TOKEN", fetch("gated/m", "config.json"))
    assert.equal(size, fetch("gated/m", "config.json", "HF_TOKEN=mock"))
  end)

  it("shows its progress: lines when piped, and a bar on a terminal", function()
    assert.matches("1.0 of 1.0 MB .* plain/m: large.safetensors\n", fetch("plain/m", "large.safetensors"))
    local words = command(fetching("plain/n", "large.safetensors"))
    for i, word in ipairs(words) do
      words[i] = support.quote(word)
    end
    local line = "stty cols 100; " .. table.concat(words, " ")
    says(("█"):rep(24) .. "  1.0 of 1.0 MB", (support.run({ "script", "-qec", line, "/dev/null" })))
  end)

  it("takes the token from the file that a login leaves", function()
    fs.mkdir(home .. "/.cache/huggingface")
    fs.write(home .. "/.cache/huggingface/token", "mock\r\n")
    says("HTTP status 401", fetch("gated/m", "config.json", "HF_HUB_DISABLE_IMPLICIT_TOKEN=1"))
    says("HTTP status 401", fetch("gated/m", "config.json", "HF_TOKEN_PATH=~/absent"))
    assert.equal(tostring(fs.stat(served .. "/config.json").size), fetch("gated/m", "config.json"))
  end)

  it("resumes a download that was cut, or starts over if the server will not", function()
    for _, model in ipairs({ "cut/m", "stubborn/m" }) do
      assert.truthy(fetch(model, "large.safetensors"):find("\n1048576$"))
    end
    says("GET /cut/storage/large.safetensors bytes=524288-", fs.read(served .. "/log"))
    says("stopped at 524288 of 1048576 bytes", fetch("broken/m", "large.safetensors"))
  end)

  it("tries again while the hub is busy, but not for ever", function()
    local output = fetch("busy/m", "large.safetensors")
    says("HTTP status 429", output)
    says("HTTP status 503", output)
    assert.truthy(output:find("\n1048576$"))
    says("HTTP status 503); try again later", fetch("down/m", "config.json"))
  end)

  it("remembers a missing file only if the hub names it so", function()
    for owner, remembered in pairs({ plain = "folder", mirror = false }) do
      says("it has no other.json", fetch(owner .. "/m", "other.json"))
      local missing = ("%s/.cache/huggingface/hub/models--%s--m/.no_exist"):format(home, owner)
      assert.equal(remembered, fs.kind(missing) or false)
    end
  end)

  it("waits for another client's lock, and uses what that client fetched", function()
    local cache = home .. "/.cache/huggingface/hub"
    fs.mkdir(cache .. "/.locks/models--plain--m")
    local holder = [[{ %s >"$0/out" 2>&1 3>&- & } && until grep -qs waiting "$0/out"; do sleep 0.02; done
      printf whole >"$0/models--plain--m/blobs/configjson"; exec 3>&-; wait]]
    local locked = [[exec 3>"$0/.locks/models--plain--m/configjson.lock"; flock 3; ]]
    local script = locked .. holder:format(support.join(command(fetching("plain/m", "config.json"))))
    support.succeed({ "timeout", "30", "sh", "-c", script, cache })
    assert.truthy(fs.read(cache .. "/out"):find("\n5$"))
    assert.falsy(fs.read(served .. "/log"):find("GET"))
  end)

  it("downloads nothing when the lock cannot be taken", function()
    local library = support.file("nolock.c", "#include <errno.h>\nint flock() { errno = ENOLCK; return -1; }")
    support.succeed({ "cc", "-std=c11", "-shared", "-fPIC", library, "-o", library .. ".so" })
    says("cannot lock it", fetch("plain/m", "config.json", "LD_PRELOAD=" .. library .. ".so"))
    assert.falsy(fs.read(served .. "/log"):find("GET"))
  end)

  it("says why it has nothing", function()
    says("HTTP status 404); check the name", fetch("absent/m", "config.json"))
    says("plain/m: it has no other.json", fetch("plain/m", "other.json"))
    says("no commit, etag or size", fetch("crooked/m", "config.json"))
    says("no commit, etag or size", fetch("sizeless/m", "config.json"))
    fs.write(served .. "/log", "")
    for _, name in ipairs({ "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE" }) do
      says(name .. " is set", fetch("plain/m", "config.json", name .. "=1"))
    end
    for _, name in ipairs({ "gpt2", "../m", "a/b/c", "a/b?c" }) do
      says("there is no such folder", fetch(name, "config.json"))
    end
    assert.equal("", fs.read(served .. "/log"))
  end)
end)
