-- The places in a block where a factor can move from activations to weights without changing what the block computes:
-- a norm or a linear map divides each of its outputs, and the layers that read them multiply their columns.
local nn = require "taper.nn"

local links = {}

---@class taper.quantization.Link
---@field matrices taper.quantization.Matrix[] those that read these activations
---@field rescale fun(scales: taper.Tensor) divides the activations by scales (channels), and multiplies the readers

local function norm_divider(norm)
  if not (norm and norm.weight) then return nil end
  local offset = norm:is_a(nn.OffsetRMSNorm) and 1 or 0
  return function(scales)
    norm.weight:copy_((norm.weight + offset) / scales - offset)
    if norm.bias then norm.bias:div_(scales) end
  end
end

local function of_expert(layer, expert) return expert and layer.weight:select(1, expert) or layer.weight end

---For the values of attention or of a gated activation, which are a layer's last outputs.
local function last_rows_divider(layer, expert)
  return function(scales)
    of_expert(layer, expert):narrow(1, layer.weight:size(-2) - #scales + 1, #scales):div_(scales:unsqueeze(2))
    if layer.bias then layer.bias:narrow(1, #layer.bias - #scales + 1, #scales):div_(scales) end
  end
end

---The links of a block that lead to a matrix that is rounded and that tokens reached.
---@param block taper.nn.Module an nn.TransformerLayer
---@param matrices taper.quantization.Matrix[]
---@return taper.quantization.Link[]
function links.of(block, matrices)
  local found = {}
  local function add(divide, readers, expert)
    local link = { matrices = {} }
    for _, matrix in ipairs(matrices) do
      local reads = matrix.layer == readers[1] and matrix.expert == (expert or matrix.expert)
      link.matrices[#link.matrices + 1] = reads and matrix.seen and matrix or nil
    end
    function link.rescale(scales)
      divide(scales)
      for _, reader in ipairs(readers) do
        of_expert(reader, expert):mul_(scales)
      end
    end
    found[#found + 1] = divide and link.matrices[1] and link or nil
  end

  local attention, mlp, experts = block.attention, block.mlp or block.experts, block.experts
  add(norm_divider(block.norm), { attention.qkv })
  if attention.kv_heads == attention.heads then add(last_rows_divider(attention.qkv), { attention.out }) end
  add(norm_divider(block.experts_norm or mlp.norm), { mlp.up, experts and experts.router })
  local is_gated = mlp.up.weight:size(-2) == 2 * mlp.down.weight:size(-1)
  for i = 1, is_gated and (experts and experts.experts or 1) or 0 do
    add(last_rows_divider(mlp.up, experts and i), { mlp.down }, experts and i)
  end
  return found
end

return links
