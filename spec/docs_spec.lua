-- Runs the ```lua blocks of each page in order, as one script in an empty folder. ```lua norun marks an illustration.
local fs = require "taper.io.fs"
local support = require "spec.support"

local PRELUDE = 'tp = require "taper"; nn, optim, amp = tp.nn, tp.optim, tp.amp; '

---The page with all but its code blanked, so that an error gives the page's own line; nil if it has no code.
local function script_of(page)
  local lines, inside, found = {}, false, false
  for line in fs.read(page):gmatch("([^\n]*)\n") do
    local fence = line:match("^%s*```(.*)")
    lines[#lines + 1] = inside and not fence and line or ""
    if fence then inside = fence == "lua" end
    found = found or inside
  end
  return found and PRELUDE .. table.concat(lines, "\n") or nil
end

describe("the manual", function()
  local pages = fs.files("docs")
  pages[#pages + 1] = fs.kind("README.md") and "README.md"
  for _, page in ipairs(pages) do
    local script = page:find("%.md$") and script_of(page)
    if script then
      it("has code that runs in " .. page, function()
        local name = page:match("[^/]*$")
        local folder = support.folder({ [name] = script })
        local output, status = support.run(("cd %s && %s %s"):format(folder, support.quote(support.command), name))
        assert.equal(0, status, output)
      end)
    end
  end
end)
