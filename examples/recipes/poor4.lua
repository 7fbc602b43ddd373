-- A deliberately poor 4-bit recipe, to show what a bad format does: evenly spaced values, one scale for each whole
-- tensor, and rounding towards zero.
--
--   taper compare --data PATH --precision bf16,examples/recipes/poor4.lua
local tp = require "taper"

local int4 = tp.format({ name = "int4", exponent = 1, mantissa = 2, specials = "none" })

return tp.amp.recipe({ input = int4, weight = int4, grad = int4, scaling = "current", rounding = "zero" })
