-- The rounding contract as arithmetic. For each storage of a program it keeps facts that hold however the program is
-- run: in any order of sums, with or without FMA and 16-bit intermediate roundings, on any device.
local FLOATS = require("taper.testing.compare").FLOATS
local tp = require "taper"

local max, huge = math.max, math.huge

local bounds = {}

-- The facts:
--   size    no element is larger
--   whole   every element is a whole number
--   error   no element is further from the true value; with 0, every way of running gives the same value
--   strict  eager code and exact compiled code give the same value on one device
--   gain    the sum over the elements of |d element / d leaf element|, which bounds a gradient
--   drift   the error of that sum
--   steady  like strict, for gradients

---The facts of an input.
function bounds.given(size, whole)
  return { size = size, whole = whole, error = 0, strict = true, gain = 1, drift = 0, steady = true, repeats = 1 }
end

local function roundoff(x) return FLOATS[x:dtype()] and 2 ^ -FLOATS[x:dtype()].bits or 0 end

local measured = {}

---A curve's largest value, slope and curvature within `reach` of 0, from a fine grid.
local function measure(text, reach)
  local key, step = text .. reach, reach / 256
  measured[key] = measured[key]
    or tp.state(function()
      local curve = assert(loadstring("local a = ... return " .. text:gsub("%$", "")))
      local y, found = curve(tp.linspace(-reach, reach, 513, { dtype = "float64", device = "cpu" })), {}
      for order = 1, 3 do
        found[order], y = 1.1 * y:abs():max():item(), (y[{ { 2, -1 } }] - y[{ { 1, -2 } }]) / step
      end
      return found
    end)
  return unpack(measured[key])
end

---How many elements meet in one result, at most.
local function meeting(step, a, y)
  local along = step.dim and a.tensor:size(step.dim) or a.tensor:dim() > 0 and a.tensor:size(-1) or 1
  return max(1, along, a.tensor:numel() / max(y:numel(), 1))
end

local function gradient_facts(a, b, round)
  local weight, slip = b and b.size or 1, b and b.error + round * b.size or 0
  local gain, drift = a.gain * a.repeats, a.drift * a.repeats
  local facts = bounds.given(gain * weight, false)
  facts.error = drift * weight + gain * (slip + round * weight * (4 + math.sqrt(a.repeats)))
  facts.strict, facts.gain = a.steady and a.repeats == 1 and (not b or b.strict), 0
  return facts
end

---The facts of the result `y` of a step, or nil if the step is too wild to keep. `operands` maps the text's letters to
---the facts of each operand, with its `tensor`.
function bounds.after(step, operands, y)
  local move, a, b, c = step.move, operands.a, operands.b, operands.c
  local round, inherited, strict, steady = roundoff(y), 0, true, true
  local whole, decided = true, true
  for letter, operand in pairs(move.fresh and {} or operands) do
    strict, steady = strict and operand.strict, steady and operand.steady
    if letter == "f" or letter == "i" then
      decided = decided and operand.error == 0
    elseif letter ~= "x" then
      inherited, whole, round = inherited + operand.error, whole and operand.whole, max(round, roundoff(operand.tensor))
    end
  end
  if step.form:find(":float()", 1, true) then round = max(round, 2 ^ -24) end
  if move.differentiates then return gradient_facts(a, b, max(round, 2 ^ -24)) end

  local n = meeting(step, a, y)
  local size, slope, curvature
  if (move.curve or move.tame) and a.size + a.error > 7 or move.narrows and a.size > 200 then return nil end
  if move.curve then
    size, slope, curvature = measure(step.form, math.ceil(a.size + a.error))
  else
    size, slope, curvature = move.bound(a.size, b and b.size or 0, c and c.size or 0, n)
  end
  size = y:dtype():find("int8") and 255 or max(size, 1)
  if size > (round == 2 ^ -11 and 2 ^ 15 or 2 ^ 30) then return nil end

  -- Whole numbers that their dtypes hold take no rounding, in any order.
  local fits = whole and (move.whole or move.copies) and size * round <= 1
  local unrounded = fits
    or not y:is_floating_point() and inherited == 0
    or (move.copies or move.jumps) and inherited == 0 and not step.form:find("[%%+] %d")
    or move.fresh and not move.inexact
  local cost = move.rough and max(round, 2 ^ -10) or round
  if move.sums then cost = cost + (y:dtype() == "float64" and round or 2 ^ -24) * math.sqrt(n) end
  local noise = move.curve and 4 * (size + slope * (a.size + 9)) or move.tame and 8 * (size + a.size) or 4 * size
  if move.kinks or move.copies then noise = max(noise, a.size) end

  local facts = bounds.given(size, fits or not y:is_floating_point() or move.jumps and not move.fractions)
  facts.error = (inherited > 0 and max(slope, 1) * inherited or 0) + (unrounded and 0 or cost * noise)
  if not decided or (move.jumps or not y:is_floating_point()) and inherited > 0 then facts.error = huge end
  facts.strict = strict and (not move.sums or unrounded)

  local reach, carried = 0, 0
  for _, letter in ipairs(y.requires_grad and { "a", "b", "c" } or {}) do
    local operand = operands[letter]
    if operand and operand.tensor.requires_grad then
      local fan = max(1, y:numel() / max(operand.tensor:numel(), 1)) * (move.fans or 1) * operand.repeats
      if move.gathers then fan = fan * max(n, y:numel() / max(a.tensor:numel(), 1) * n) end
      steady = steady and fan <= (move.fans or 1)
      reach, carried = reach + fan * operand.gain, carried + fan * operand.drift
      cost = cost + (fan > 2 and 2 ^ -24 * math.sqrt(fan) or 0)
    end
  end
  facts.gain, facts.steady = max(slope, 1) * reach, steady and facts.strict and not move.sums
  facts.drift = max(slope, 1) * carried
    + reach * ((curvature or 0) * inherited + 4 * cost * (max(slope, 1) + (curvature and noise or 0)))
  if facts.error == huge or move.kinks and inherited > 0 or facts.drift ~= facts.drift then facts.drift = huge end
  if facts.gain > 2 ^ 14 and round == 2 ^ -11 then facts.drift = huge end -- float16 gradients may overflow
  return facts
end

---Makes the facts of a storage cover a write into it.
function bounds.merge(old, new)
  old.size, old.error = max(old.size, new.size), max(old.error, new.error)
  old.gain, old.drift = old.gain + new.gain, old.drift + new.drift
  old.whole, old.strict, old.steady = old.whole and new.whole, old.strict and new.strict, old.steady and new.steady
end

return bounds
