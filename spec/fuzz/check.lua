-- Runs a program in every way, and holds each to the plain evaluator as far as its bounds say.
local compare = require "taper.testing.compare"
local modes = require "taper.tensor.modes"
local program = require "spec.fuzz.program"
local replicas = require("taper.testing.compiled").replicas
local tp = require "taper"

local check = {}

-- As text, so that a script can show them too.
local WAYS = {
  evaluator = "tp.compile(fn, { fuse = false })",
  eager = "fn",
  exact = "tp.compile(fn, { exact = true, recompute = math.huge })",
  region = "function(...) return tp.fuse(fn, ...) end",
  fast = "tp.compile(fn)",
}

-- The one valid kind of program that tp.compile turns down.
local REFUSAL = "overlaps another tensor that the function uses, and one of them is written"

---Copies of the outputs and then of the inputs, after each of two calls. Unless some are captured, the second
---call gets its inputs at other addresses.
local function observe(p, way, device, bind, originals)
  local lasting, seen = replicas(originals, device), {}
  local wrap = assert(loadstring("local tp = ... return function(fn) return " .. WAYS[way] .. " end"))(tp)
  local fn, args = bind(wrap, unpack(lasting))
  tp.seed(p.seed)
  for call = 1, 2 do
    local outputs = { fn(unpack(args)) }
    for i, x in ipairs(lasting) do
      outputs[#p.outputs + i] = x
    end
    for i = 1, #p.outputs + #lasting do
      seen[#seen + 1] = assert(outputs[i], "a result is missing"):detach():to("cpu"):clone()
    end
    for i, x in ipairs(call == 1 and lasting or {}) do
      x.grad = nil
      x:detach():copy_(originals[i]:detach())
    end
    if call == 1 and #args == #lasting then
      lasting = replicas(originals, device)
      args = lasting
    end
  end
  return seen
end

local function differ(actual, expected, allowed)
  if actual:dtype() ~= expected:dtype() or actual:dtype() == "int64" then return compare.identical(actual, expected) end
  return compare.close(actual, expected, { atol = allowed })
end

---Strict values must also equal those of a twin that rounds alike: the evaluator on the CPU, eager code elsewhere.
local function judge(p, known, way, seen, tally)
  local count = #p.outputs + #p.inputs
  local twin = way ~= "fast" and (seen.on_cpu and "evaluator" or way ~= "eager" and seen.eager and "eager")
  for i, y in ipairs(seen[way]) do
    local at = (i - 1) % count + 1
    local name = p.outputs[at] or p.inputs[at - #p.outputs].name
    local facts = known[name]
    local against, allowed = "evaluator", 2 * facts.error
    local difference = allowed < math.huge and differ(y, seen.evaluator[i], allowed)
    if not difference and facts.strict and twin then
      against, allowed, difference = twin, 0, differ(y, seen[twin][i], 0)
    end
    if difference then
      local text = ("%s of call %d, %s against %s: %s"):format(name, math.ceil(i / count), way, against, difference)
      return { way = way, against = against, name = name, allowed = allowed, text = text }
    end
    local kind = allowed == 0 and "equal" or allowed < math.huge and "bounded" or "unchecked"
    if p.outputs[at] then tally[kind] = (tally[kind] or 0) + 1 end
  end
end

local function run(p, known, device, ways, tally)
  local inputs, bind = program.load(p)
  local originals, seen = modes.with("device", "cpu", inputs), { on_cpu = device == "cpu" }
  for _, way in ipairs(ways) do
    local where = way == "evaluator" and "cpu" or device
    local ok, result = pcall(modes.with, "device", where, observe, p, way, where, bind, originals)
    if not ok and tostring(result):find(REFUSAL, 1, true) then
      tally.refused = (tally.refused or 0) + 1
      return nil
    end
    if not ok then
      return { way = way, against = "evaluator", raised = true, text = way .. " raised: " .. tostring(result) }
    end
    seen[way] = result
    local failure = way ~= "evaluator" and judge(p, known, way, seen, tally)
    if failure then return failure end
  end
end

---Nil if the program passes or is not valid; else the failure's `way`, what it was held `against`, and its `text`.
---Options: `ways`, a list in place of the usual three; `like`, an earlier failure, to look for that one alone; `tally`,
---which counts the outputs that had to be "equal", were "bounded" or went "unchecked", and the programs "refused".
function check.run(p, device, options)
  options = options or {}
  local like, ways = options.like, options.ways or { "eager", p.seed % 4 == 0 and "region" or "exact", "fast" }
  if like then
    ways = like.against == "eager" and { "eager", like.way } or { like.way ~= "evaluator" and like.way or nil }
  end
  local known = program.analyse(p)
  local failure = known and tp.scope(run, p, known, device, { "evaluator", unpack(ways) }, options.tally or {})
  return failure and (not like or failure.way == like.way and failure.raised == like.raised) and failure or nil
end

---A script that shows the failure, with nothing but Taper.
function check.script(p, device, failure)
  local script = ("-- Seed %d: %s\n"):format(p.seed, (failure.text:gsub("\n", "\n-- ")))
    .. program.source(p)
    .. [[
local function run(device, wrap)
  tp.set_default_device("cpu")
  local all = require("taper.testing.compiled").replicas(inputs(), device)
  local fn, args = bind(wrap, unpack(all))
  tp.set_default_device(device)
  tp.seed(%d)
  local results = { fn(unpack(args)) }
  return %s
end
local expected = run(%q, function(fn) return %s end)
local actual = run(%q, function(fn) return %s end)
require("taper.testing").close(actual, expected, { atol = %.17g })
]]
  local chosen = "all[1]"
  for i = 1, #p.outputs + #p.inputs do
    if p.outputs[i] and p.outputs[i] == failure.name then chosen = ("results[%d]"):format(i) end
    if p.inputs[i] and p.inputs[i].name == failure.name then chosen = ("all[%d]"):format(i) end
  end
  local head, tail = script:match("^(.*)(local function run%(device.*)$")
  return head
    .. tail:format(
      p.seed,
      chosen,
      failure.against == "evaluator" and "cpu" or device,
      WAYS[failure.against],
      device,
      WAYS[failure.way],
      failure.allowed or 0
    )
end

return check
