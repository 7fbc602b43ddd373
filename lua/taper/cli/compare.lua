-- taper compare: trains a model across precisions, options and seeds, and shows how they differ.
local argparse = require "argparse"
local compare = require "taper.lab.compare"
local core = require "taper.internal.core"
local flags = require "taper.lab.flags"

return function(args)
  local parser = argparse("taper compare", "Trains a model across precisions, options and seeds.")
  parser:usage("Usage: taper compare --data PATH [--precision A,B,...] [--vary NAME=A,B]... [OPTION...]")
  flags.declare(parser:help_max_width(100), compare.groups)
  local given = parser:parse(args)
  local comparison = compare.run(given, "taper compare " .. table.concat(args, " "))
  if not comparison.trials[1] then return 0 end -- only the first rank reports
  local results, notes = compare.text(comparison)
  print(results)
  if not given.quiet then print("\n" .. notes) end
  if comparison.fault then core.raise("%s", comparison.fault) end
  return 0
end
