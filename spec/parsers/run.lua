-- usage: taper spec/parsers/run.lua [--seconds N] [READER...]
local arguments = require "taper.arguments"
local mutation = require "spec.parsers.mutation"
local support = require "spec.support"

local parser = require("argparse")("spec/parsers/run.lua", "Feeds damaged files to the readers written in Lua.")
parser:argument("readers", "All by default."):args("*"):choices(arguments.sorted_keys(mutation.readers))
parser:option("--seconds", "Processor time for each reader.", "600", tonumber)
local given = parser:parse(arg)

for _, name in ipairs(given.readers[1] and given.readers or arguments.sorted_keys(mutation.readers)) do
  local deadline = os.clock() + given.seconds
  local loaded, refused = mutation.run(name, function() return os.clock() < deadline end)
  print(
    ("%s: %d damaged files, of which %d loaded and %d were refused"):format(name, loaded + refused, loaded, refused)
  )
end
support.clean_up()
