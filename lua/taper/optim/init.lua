-- Optimisers and learning-rate schedules.
local algorithms = require "taper.optim.algorithms"
local arguments = require "taper.internal.arguments"

local optim = {
  Adam = algorithms.Adam,
  AdamW = algorithms.AdamW,
  Muon = algorithms.Muon,
  Optimizer = require "taper.optim.optimizer",
  SGD = algorithms.SGD,
  schedules = require "taper.optim.schedules",
}

---Parameter groups in which only matrices decay, and gains and biases do not.
---@param parameters taper.Tensor[]
---@return table[]
function optim.decay_groups(parameters)
  arguments.list("decay_groups", "the parameters", parameters)
  local matrices, vectors, groups = {}, {}, {}
  for _, p in ipairs(parameters) do
    table.insert(p:dim() >= 2 and matrices or vectors, p)
  end
  if matrices[1] then table.insert(groups, { params = matrices }) end
  if vectors[1] then table.insert(groups, { params = vectors, weight_decay = 0 }) end
  return groups
end

return arguments.strict(optim)
