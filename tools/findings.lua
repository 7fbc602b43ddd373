-- usage: taper findings.lua REPORT FILE...
-- Prints what lua-language-server's JSON report says about the files, and fails if it says anything.
local json = require "taper.io.json"

local report = json.load(arg[1])
os.remove(arg[1]) -- so that a server that fails to run is not judged by an old report
local count = 0
for i = 2, #arg do
  for uri, findings in pairs(report) do
    if uri:sub(-#arg[i] - 1) == "/" .. arg[i] then
      for _, finding in ipairs(findings) do
        local message = finding.message:match("[^\n]*")
        print(("%s:%d: %s (%s)"):format(arg[i], finding.range.start.line + 1, message, finding.code))
        count = count + 1
      end
    end
  end
end
os.exit(count == 0)
