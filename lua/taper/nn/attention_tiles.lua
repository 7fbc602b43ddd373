-- nn.attention_tiles: which tiles of scores a mask leaves full, partial and empty.
local attention_functions = require "taper.nn.attention_functions"
local attention_options = require "taper.nn.attention_options"
local composed = require "taper.nn.composed_attention"
local tp = require "taper.tensor"

local nn = {}

local TILE, MARKS = 128, { [0] = ".", "+", "#" }

---It prints as a map of the first head of the first example, with queries down and keys across.
---@class taper.nn.AttentionTiles
---@field kinds taper.Tensor (batch, heads, query tiles, key tiles): 0 if empty, 1 if partial and 2 if full
---@field full integer
---@field partial integer
---@field empty integer
local Tiles = {}

function Tiles:__tostring()
  local lines = { ("%d full (#), %d partial (+) and %d empty (.)"):format(self.full, self.partial, self.empty) }
  for _, row in ipairs(self.kinds[1][1]:totable()) do
    for i, kind in ipairs(row) do
      row[i] = MARKS[kind]
    end
    lines[#lines + 1] = table.concat(row, " ")
  end
  return table.concat(lines, "\n")
end

local function row_of_tiles(shape, query, functions, device)
  local place = composed.place(shape, { query = query, key = 0 }, device)
  local visible = attention_functions.visible(functions, place) or tp.ones({}, { dtype = "bool", device = device })
  local kinds = {}
  for i, tile in ipairs(visible:expand(shape):split(TILE, 4)) do
    local seen = tile:sum({ 3, 4 })
    kinds[i] = seen:gt(0):int() + seen:eq(TILE * TILE):int()
  end
  return tp.stack(kinds, 3)
end

---The tiles of 128 x 128 scores that attention with these options visits. It skips the empty ones, and evaluates the
---mask only in the partial ones. A tile that reaches past the end is never full. This needs no GPU.
---@param q taper.Tensor
---@param k taper.Tensor
---@param options? taper.nn.DotProductOptions
---@return taper.nn.AttentionTiles
function nn.attention_tiles(q, k, options)
  options = attention_options.checked(q, k, k, options)
  options.dropout = 0 -- it hides no tile, and would draw a seed
  local functions, rows = attention_functions.of(q, options), {}
  for query = 0, q:size(3) - 1, TILE do
    local shape = { q:size(1), q:size(2), math.min(TILE, q:size(3) - query), k:size(3) }
    rows[#rows + 1] = tp.scope(row_of_tiles, shape, query, functions, q:device())
  end
  local tiles = { kinds = tp.stack(rows, 3):cpu() }
  for kind, name in ipairs({ "empty", "partial", "full" }) do
    tiles[name] = tiles.kinds:eq(kind - 1):sum():item()
  end
  return setmetatable(tiles, Tiles)
end

return nn
