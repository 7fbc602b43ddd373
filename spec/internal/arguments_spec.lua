local arguments = require "taper.internal.arguments"
local ffi = require "ffi"

describe("an array for C", function()
  it("keeps its length when a compiled loop that never used it leaves by a rare branch", function()
    local Numbers, lengths = ffi.typeof("int64_t[?]"), {}
    for i = 1, 300 do
      local array = arguments.array(Numbers, 2)
      if i % 100 == 0 then table.insert(lengths, ffi.sizeof(array)) end
    end
    assert.same({ 16, 16, 16 }, lengths)
  end)
end)
