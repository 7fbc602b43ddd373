-- Makes the random program for a seed.
local MOVES = require "spec.fuzz.moves"
local program = require "spec.fuzz.program"

local random = math.random

local function one_of(list) return list[random(#list)] end

---From a list whose items have their weights first.
local function weighted(list)
  local total = 0
  for _, item in ipairs(list) do
    total = total + item[1]
  end
  total = total * random()
  for _, item in ipairs(list) do
    total = total - item[1]
    if total < 0 then return item end
  end
end

local SIZES = {
  { 1, function() return random(0, 2), random(0, 3), random(0, 3) end }, -- empty, and ones
  { 8, function() return random(1, 6), random(1, 9), random(2, 19) end }, -- ragged
  { 6, function() return random(1, 4), 8 * random(1, 4), 8 * random(1, 8) end }, -- whole vectors
  { 3, function() return random(1, 5), random(20, 70), one_of({ 31, 33, 64, 127, 128, 129, 257, 768 }) end },
  { 1.5, function() return random(1, 2), random(1, 5), one_of({ 1024, 4099, 8192, 20000, 50257 }) end }, -- long rows
  { 1.5, function() return random(1, 9), one_of({ 512, 1001, 3000 }), one_of({ 1, 2, 3, 8, 24 }) end }, -- tall
  { 0.15, function() return random(2, 4), one_of({ 512, 601 }), one_of({ 1024, 777 }) end }, -- millions
}
local SHAPES =
  { "A, B, C", "A, B, C", "A, B, C", "B, C", "B, C", "C", "C", "A, B, 1", "A, 1, C", "B, 1", "", "8, C", "B" }
local FLOATS = { "float32", "float32", "float32", "bfloat16", "bfloat16", "float16", "float64" }
local OTHERS = { "int64", "int64", "int32", "int8", "uint8", "bool", "bool" }

---A tensor of that shape: row-major, transposed, starting at an odd address, or with gaps.
local function laid_out(shape, fill)
  local front, before, last = shape:match("^(.-)(%w*),? ?(%w+)$")
  local choice = last and random(8)
  if choice == 1 and shape:find(",") then
    return fill(("%s%s, %s"):format(front, last, before)) .. ":transpose(-1, -2)"
  end
  if choice == 2 then return fill(shape .. " + 1") .. "[{ '...', { 2, -1 } }]" end
  if choice == 3 then return fill(shape .. " * 2") .. "[{ '...', { 1, -1, 2 } }]" end
  return fill(shape)
end

local function new_input(p, theme, index)
  local input = { name = "x" .. index, captured = random() < 0.3, size = 2, whole = theme.whole }
  if index > 1 and random() < 0.12 then
    input.text = "x" .. random(index - 1) .. one_of({ "", ":detach()", ":detach():transpose(1, -1)", ":detach()[-1]" })
    return input
  end
  local floating = index == 1 or random() < 0.7
  local dtype = not floating and one_of(OTHERS) or random() < 0.7 and theme.dtype or one_of(FLOATS)
  input.whole = (input.whole or not floating) and not (floating and p.special)
  input.text = laid_out(index == 1 and SHAPES[random(5)] or one_of(SHAPES), function(shape)
    local values = input.whole and "tp.randint(%d, 3, { %s })" or "(tp.rand({ %.0s%s }) * 4 - 2)"
    values = values:format(dtype == "uint8" and 0 or dtype == "bool" and 0 or -2, shape)
    if floating and p.special then -- log gives NaN and -inf, and the division inf
      values = ("tp.rand({ %s }):lt(0.1):where(tp.randint(-1, 2, { %s }) / 0, %s)"):format(shape, shape, values)
    end
    return ("%s:to('%s')"):format(values, dtype)
  end)
  if floating and theme.gradients and random() < 0.7 then input.text = input.text .. ":detach():requires_grad_()" end
  return input
end

local FITS = {
  f = function(known) return known.dtype == "bool" end,
  i = function(known) return known.dtype:find("^u?int") end,
  x = function(known) return known.leaf end,
}

---Mostly a recent name, so that chains form, and one whose values can be checked.
local function pick(order, known, fits)
  local candidates = {}
  for _, name in ipairs(order) do
    local checkable = known[name].error < math.huge or known[name].strict
    candidates[#candidates + 1] = checkable and (not fits or fits(known[name])) and name or nil
  end
  if #candidates == 0 then return nil end
  return candidates[random() < 0.5 and random(#candidates) or math.max(1, #candidates - random(0, 1))]
end

local function new_step(order, known, theme, move)
  local step = { name = "v" .. #order + 1, move = move, form = move[random(2, #move)], operands = {} }
  if theme.whole and not (move.whole or move.copies or move.jumps or move.differentiates) and random() < 0.9 then
    return nil
  end
  for letter in step.form:gmatch("%$(%l)") do
    local fits = FITS[letter] or letter == "a" and move.differentiates and function(each) return each.tracked end or nil
    step.operands[letter] = step.operands[letter] or pick(order, known, fits)
    if not step.operands[letter] then return nil end
  end
  local a = known[step.operands.a]
  local words = setmetatable({
    D = random(math.max(a.rank, 1)),
    E = random(math.max(a.rank, 1)),
    N = one_of({ 1, 2, 3, "(-2)" }),
    K = one_of({ "{ keepdim = true }", "{ keepdim = true }", "{}" }),
    R = one_of({ 0.1, 0.5, 0.75, 0.999 }),
    T = ("'%s'"):format(one_of(FLOATS)),
  }, { __index = step.operands })
  step.dim = step.form:find("$D", 1, true) and words.D or nil
  step.text = step.form
    :gsub("%$(%a)", function(letter) return words[letter] end)
    :gsub("^(tp%.when.*)$", "%1 or " .. words.a)
  if move.writes and (a.input or random() < 0.2) then
    step.text = "tp.no_grad(function() return " .. step.text .. " end)"
  end
  return step
end

---Every result that nothing else uses, and a few that something does.
local function choose_outputs(p)
  local used = {}
  for _, step in ipairs(p.steps) do
    for _, name in pairs(step.operands) do
      used[name] = true
    end
  end
  for _, step in ipairs(p.steps) do
    if random() < (used[step.name] and 0.1 or 0.9) or step == p.steps[#p.steps] then
      table.insert(p.outputs, step.name)
    end
  end
end

---`most_elements` keeps the larger sizes out.
return function(seed, most_elements)
  math.randomseed(seed)
  local p, order = { seed = seed, inputs = {}, steps = {}, outputs = {}, special = random() < 0.08 }, {}
  repeat
    p.sizes = { weighted(SIZES)[2]() }
  until p.sizes[1] * p.sizes[2] * p.sizes[3] <= (most_elements or math.huge)
  local theme = { dtype = one_of(FLOATS), whole = random() < 0.4, gradients = random() < 0.5 }
  local known
  local function try(list, item)
    list[#list + 1] = item
    local found = item and program.analyse(p)
    if found then
      known, order[#order + 1] = found, item.name
    elseif item then
      list[#list] = nil
    end
  end
  local input_count, step_count = random(2, 5), one_of({ 3, 6, 10, 14, 20, 30 })
  while #p.inputs < input_count do
    try(p.inputs, new_input(p, theme, #p.inputs + 1))
  end
  while #p.steps < step_count do
    try(p.steps, new_step(order, known, theme, weighted(MOVES)))
  end
  local last = random() < 0.5 and new_step(order, known, theme, MOVES[#MOVES])
  if last then
    last.outside = true
    try(p.steps, last)
  end
  choose_outputs(p)
  return p
end
