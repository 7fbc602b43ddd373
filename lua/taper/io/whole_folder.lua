-- Writing a folder so that it is either whole or not there.
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"

---Calls `fill(folder)` with a hidden folder beside `path`, which takes its place only once `fill` has returned.
---@param path string a folder that is empty or does not exist
---@param fill fun(folder: string): any
---@return any
return function(path, fill)
  local parent, name = file.split((path:gsub("(.)/+$", "%1")))
  if fs.kind(path) and (fs.kind(path) ~= "folder" or fs.list(path)[1] or name:find("^%.%.?$")) then
    file.refuse(path, "it exists already; remove it, or choose another folder")
  end
  local partial = ("%s.%s.partial"):format(parent, name)
  fs.mkdir(partial)
  local is_whole = false -- then it is kept even if it cannot be renamed
  return fs.holding(partial, core.finally, function() return is_whole or fs.remove(partial) end, function()
    for _, left in ipairs(fs.list(partial)) do -- by a run that was killed
      fs.remove(partial .. "/" .. left)
    end
    local result = fill(partial)
    fs.sync(partial)
    is_whole = true
    local renamed, why = pcall(fs.rename, partial, parent .. name)
    if not renamed then error(("%s; the result is in %s"):format(why, partial), 0) end
    return result
  end)
end
