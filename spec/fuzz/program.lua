-- A random program as data and as Lua source.
--
-- A program has `sizes` A, B and C, a `seed`, `inputs` ({name, text, size, whole, captured}), `steps` ({name, form,
-- text, move, operands, dim}) and `outputs` (names). Every input counts as an output too, since steps may write it.
-- A last step marked `outside` runs eagerly, to differentiate through the compiled function.
local bounds = require "spec.fuzz.bounds"
local tp = require "taper"

local program = {}

local function names(list, keep)
  local found = {}
  for _, item in ipairs(list) do
    if not keep or keep(item) then found[#found + 1] = item.name end
  end
  return table.concat(found, ", ")
end

---Whether source text uses a name.
function program.mentions(text, name) return text:find("%f[%w]" .. name .. "%f[%W]") ~= nil end
local mentions = program.mentions

local function captured(input) return input.captured end
local function passed(input) return not input.captured end

---Source that defines `inputs()`, which makes them all on the CPU, and `bind(wrap, inputs...)`, which gives the
---wrapped function under test and a list of its arguments.
function program.source(p)
  local lines = { 'local tp = require "taper"', ("local A, B, C = %d, %d, %d"):format(unpack(p.sizes)) }
  local function add(...) lines[#lines + 1] = string.format(...) end
  add("local function inputs()\n  tp.seed(%d)", p.seed)
  for _, input in ipairs(p.inputs) do
    add("  local %s = %s", input.name, input.text)
  end
  add("  return { %s }\nend\nlocal function bind(wrap, %s)", names(p.inputs), names(p.inputs))
  if names(p.inputs, captured) ~= "" then add("  -- captured: %s", names(p.inputs, captured)) end
  local args, last, results = names(p.inputs, passed), p.steps[#p.steps], table.concat(p.outputs, ", ")
  local outside = last and last.outside and last
  add("  local step = wrap(function(%s)", args)
  for _, step in ipairs(p.steps) do
    if step ~= outside then add("    local %s = %s", step.name, step.text) end
  end
  if outside then
    local handed = names(p.steps, function(step) return step ~= last and mentions(last.text .. results, step.name) end)
    local detached = handed:gsub("%w+", function(name) return name ~= last.operands.a and name .. ":detach()" end)
    add("    return %s\n  end)\n  return function(%s)", detached, args)
    add("    local %s = step(%s)\n    local %s = %s", handed ~= "" and handed or "_", args, last.name, last.text)
    add("    return %s\n  end, { %s }\nend", results, args)
  else
    add("    return %s\n  end)\n  return step, { %s }\nend", results, args)
  end
  return table.concat(lines, "\n") .. "\n"
end

---The functions `inputs` and `bind` of program.source.
function program.load(p) return assert(loadstring(program.source(p) .. "return inputs, bind", "=program"))() end

local chunks = setmetatable({}, { __mode = "v" })

local function evaluate(text, variables)
  local chunk = chunks[text] or assert(loadstring("return (" .. text .. ")"))
  chunks[text] = chunk
  return setfenv(chunk, variables)()
end

local function follow(p, step, variables, facts)
  local operands = {}
  for letter, name in pairs(step.operands) do
    operands[letter] = setmetatable({ tensor = variables[name] }, { __index = facts[variables[name]:storage_id()] })
  end
  local y, a = evaluate(step.text, variables), operands.a
  assert(tp.is_tensor(y) and y:numel() <= math.max(4096, 2 * p.sizes[1] * p.sizes[2] * p.sizes[3]))
  local old = facts[y:storage_id()]
  if old and not step.move.writes then
    assert(not step.move.differentiates)
    old.repeats = old.repeats * math.max(1, y:numel() / math.max(a.tensor:numel(), 1))
    return y
  end
  local new = assert(bounds.after(step, operands, y))
  if p.special and new.error > 0 then new.error = math.huge end
  if old then
    assert(not (old.input and y.requires_grad and not step.text:find("no_grad")), "history in an argument")
    bounds.merge(old, new)
  end
  facts[y:storage_id()] = old or new
  return y
end

---Traces the program without running it. Gives what is known of each name (its facts, `dtype`, `rank`, `tracked` and
---`leaf`), or nil if the program is not valid.
function program.analyse(p)
  local known
  local function trace()
    local variables, facts = { tp = tp, math = math, A = p.sizes[1], B = p.sizes[2], C = p.sizes[3] }, {}
    for _, input in ipairs(p.inputs) do
      local x = evaluate(input.text, variables)
      variables[input.name] = x
      facts[x:storage_id()] = facts[x:storage_id()] or bounds.given(input.size, input.whole)
      facts[x:storage_id()].input = true
    end
    for _, step in ipairs(p.steps) do
      variables[step.name] = follow(p, step, variables, facts)
    end
    known = {}
    for name, x in pairs(variables) do
      known[name] = tp.is_tensor(x)
          and setmetatable({
            dtype = x:dtype(),
            rank = x:dim(),
            tracked = x.requires_grad,
            leaf = x.requires_grad and name:find("^x") ~= nil,
          }, { __index = facts[x:storage_id()] })
        or nil
    end
    error("nothing needs compiling")
  end
  pcall(tp.compile(trace))
  return known
end

return program
