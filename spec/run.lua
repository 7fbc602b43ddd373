-- usage: taper spec/run.lua [PATH...] [BUSTED OPTION...]
-- Runs busted in this process. spec/cross and spec/mpi need more than Taper, so they run only when named.
local fs = require "taper.fs"

local APART = { "spec/cross/", "spec/mpi/" }

local function belongs(file, root)
  for _, folder in ipairs(APART) do
    if file:find(folder, 1, true) and not (root .. "/"):find(folder, 1, true) then return false end
  end
  return file == root or file:find("_spec%.lua$")
end

local roots, options = {}, { "--ignore-lua", "--output=spec/report.lua" }
for _, word in ipairs(arg) do
  table.insert((#options > 2 or word:find("^%-")) and options or roots, word)
end
for _, root in ipairs(#roots > 0 and roots or { "spec" }) do
  for _, file in ipairs(fs.files(root)) do
    if belongs(file, root) then options[#options + 1] = file end
  end
end
assert(options[#options]:find("%.lua$") and #options > 2, "there are no specs in " .. table.concat(roots, " "))

options[0] = arg[0]
_G.arg = options
require("busted.runner")({ standalone = false })
