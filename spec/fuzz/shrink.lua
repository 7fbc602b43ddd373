-- Makes a failing program as small as it can be while it still fails.
local mentions = require("spec.fuzz.program").mentions

local function copy(value)
  local result = {}
  for key, inner in pairs(value) do
    result[key] = type(inner) == "table" and key ~= "move" and copy(inner) or inner
  end
  return result
end

---Removes a name, and all that depends on it.
local function remove(p, name)
  for _, list in ipairs({ p.outputs, p.inputs, p.steps }) do
    for i = #list, 1, -1 do
      if (list[i].name or list[i]) == name then table.remove(list, i) end
    end
  end
  for _, list in ipairs({ p.inputs, p.steps }) do
    for _, item in ipairs({ unpack(list) }) do
      if mentions(item.text, name) then remove(p, item.name) end
    end
  end
end

local function rename(p, old, new)
  for _, step in ipairs(p.steps) do
    step.text = step.text:gsub("%f[%w]" .. old .. "%f[%W]", new)
    for letter, name in pairs(step.operands) do
      step.operands[letter] = name == old and new or name
    end
  end
  for i, name in ipairs(p.outputs) do
    p.outputs[i] = name == old and new or name
  end
end

---Functions that each make a program simpler in one way.
local function edits(p)
  local list = {}
  local function add(edit) list[#list + 1] = edit end
  for d, size in ipairs(p.sizes) do
    for _, smaller in ipairs({ 1, 2, 3, 8, 16, math.floor(size / 2) }) do
      if smaller < size then add(function(q) q.sizes[d] = math.min(q.sizes[d], smaller) end) end
    end
  end
  for i = #p.steps, 1, -1 do
    local step = p.steps[i]
    add(function(q) remove(q, step.name) end)
    local function replace(by)
      add(function(q)
        rename(q, step.name, by)
        remove(q, step.name)
      end)
    end
    for _, letter in ipairs({ "a", "b" }) do
      if step.operands[letter] then
        replace(step.operands[letter])
        add(function(q) -- a write that only shows its operand's fault gives way to that operand as an output
          remove(q, step.name)
          table.insert(q.outputs, step.operands[letter])
        end)
      end
    end
    for _, input in ipairs(p.inputs) do
      replace(input.name)
    end
  end
  for i = #p.outputs, 1, -1 do
    add(function(q) table.remove(q.outputs, i) end)
  end
  for _, input in ipairs(p.inputs) do
    add(function(q) remove(q, input.name) end)
  end
  return list
end

local function weight(p)
  return 1e9 * (2 * #p.steps + #p.inputs + #p.outputs) + p.sizes[1] + p.sizes[2] + p.sizes[3]
end

---`fails(program)` gives a failure or nil. Returns the smallest program found, and its failure.
return function(p, failure, fails)
  repeat
    local before = weight(p)
    for _, edit in ipairs(edits(p)) do
      local smaller = copy(p)
      edit(smaller)
      local found = #smaller.inputs > 0 and weight(smaller) < weight(p) and fails(smaller)
      if found then
        p, failure = smaller, found
      end
    end
  until weight(p) == before
  return p, failure
end
