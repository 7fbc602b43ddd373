-- What a traced function assigns in the plain tables among its arguments, as in `state.h = cell(state.h)`. It sees
-- copies of them, so each replay repeats the assignments in the caller's tables.
local arguments = require "taper.internal.arguments"
local tree = require "taper.tensor.tree"

local assignments = {}

---@class taper.Assignment
---@field table integer a position in tree.tables of the arguments
---@field key any
---@field value any

local function unchanged(a, b)
  return rawequal(a, b) or type(a) == "number" and type(b) == "number" and a ~= a and b ~= b
end

---Notes what the tables hold, and returns a function that lists the assignments since then.
---@param args table
---@return fun(): taper.Assignment[]
function assignments.watch(args)
  local tables, before = tree.tables(args), {}
  for i, fields in ipairs(tables) do
    before[i] = arguments.merged(fields)
  end
  return function()
    local list = {}
    for i, fields in ipairs(tables) do
      for _, key in ipairs(arguments.sorted_keys(arguments.merged(before[i], fields))) do
        if not unchanged(before[i][key], fields[key]) then
          list[#list + 1] = { table = i, key = key, value = fields[key] }
        end
      end
    end
    return list
  end
end

---@param list taper.Assignment[]
---@param args table
function assignments.apply(list, args)
  local tables = tree.tables(args)
  for _, assignment in ipairs(list) do
    tables[assignment.table][assignment.key] = assignment.value
  end
end

return assignments
