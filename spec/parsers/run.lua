-- usage: taper spec/parsers/run.lua [--seconds N] [READER...]
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local mutation = require "spec.parsers.mutation"
local readers = require "spec.parsers.readers"
local support = require "spec.support"

local names = arguments.sorted_keys(readers)
local parser = require("argparse")("spec/parsers/run.lua", "Feeds damaged files to the readers written in Lua.")
parser:argument("readers", "All by default."):args("*"):choices(names)
parser:option("--seconds", "Wall-clock time for each reader.", "600", tonumber)
local given = parser:parse(arg)

core.finally(support.clean_up, function()
  for _, name in ipairs(given.readers[1] and given.readers or names) do
    local deadline, started = core.C.tp_clock() + given.seconds, os.clock()
    local loaded, refused = mutation.run(name, function() return core.C.tp_clock() < deadline end)
    print(("%s: %d damaged files in %.0f s of processor time; %d loaded and %d were refused"):format(name,
      loaded + refused, os.clock() - started, loaded, refused))
  end
end)
