local arguments = require "taper.internal.arguments"
local mutation = require "spec.parsers.mutation"
local readers = require "spec.parsers.readers"

describe("a damaged file loads or is refused by name:", function()
  for _, name in ipairs(arguments.sorted_keys(readers)) do
    it(name, function()
      local loaded, refused = mutation.run(name, function(seed) return seed <= 200 end)
      assert.is_true(loaded > 0 and refused > 50)
    end)
  end
end)
