-- Writing files together, each rank its own. The ranks must all see one folder.
local collectives = require "taper.dist.collectives"
local core = require "taper.internal.core"
local tp = require "taper.tensor"

local team = {}

local function of_each_rank(number)
  return tp.scope(function()
    return collectives.all_gather(tp.tensor(number, { dtype = "int64", device = "cpu" })):totable()
  end)
end

---Whether this rank writes what only one may.
---@return boolean
function team.leads() return collectives.rank() == 0 end

---The sum of `count` over the ranks before this one, and over all.
---@param count integer
---@return integer before, integer total
function team.sum(count)
  local before, total = 0, 0
  for i, each in ipairs(of_each_rank(count)) do
    before, total = before + (i <= collectives.rank() and each or 0), total + each
  end
  return before, total
end

---Calls `write()` on every rank, and waits for them. If it fails on one, all raise, and so stay in step.
---@param write function
function team.each(write)
  local written, why = pcall(write)
  for i, failed in ipairs(of_each_rank(written and 0 or 1)) do
    if not written then error(why, 0) end
    if failed == 1 then core.raise("rank %d could not write its part", i - 1) end
  end
end

return team
