-- Seeded mutation of the files that Lua reads. A damaged file must load, or be refused in one line that names it.
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local readers = require "spec.parsers.readers"
local support = require "spec.support"
local tp = require "taper"
local usage = require "bench.usage"

local mutation = {}

local MOST_BYTES, MOST_SECONDS = 2 ^ 26, 5

local function peak() return tp.memory().peak + usage.peak_bytes() end

---Whether the file loaded, and what is wrong with the way that it was read, if anything.
local function attempt(read, folder, path)
  tp.reset_peak_memory()
  local before, started = peak(), os.clock()
  local ok, why = pcall(tp.scope, read, path)
  local unclear = not ok and (not why:find(folder, 1, true) or why:find("lua/taper/") or why:find("%c")) and why
  local large, slow = peak() - before > MOST_BYTES, os.clock() - started > MOST_SECONDS
  return ok, unclear or large and "a large allocation" or slow and "a hang"
end

local function run(name, continues)
  local folder, loaded, refused, seed = support.folder(), 0, 0, 1
  local file, damage, read = readers[name](folder)
  local path, sound = folder .. "/" .. file, fs.read(folder .. "/" .. file)
  while continues(seed) do
    math.randomseed(seed)
    local bytes = sound
    for _ = 1, math.random(3) do
      bytes = damage(bytes)
    end
    os.remove(path) -- some file systems wait for the disk when a file is overwritten
    local stream = fs.open(path, "wb")
    stream:write(bytes)
    stream:close()
    local ok, fault = attempt(read, folder, path)
    if fault then error(("%s, seed %d: %s"):format(name, seed, fault)) end
    loaded, refused, seed = loaded + (ok and 1 or 0), refused + (ok and 0 or 1), seed + 1
  end
  return loaded, refused
end

---Tries seeds from 1 for as long as `continues(seed)`. Warnings are formatted, and not shown.
---@param name string one of spec/parsers/readers.lua
---@param continues fun(seed: integer): boolean
---@return integer loaded, integer refused
function mutation.run(name, continues)
  local warn = core.warn
  core.warn = string.format
  return core.finally(function() core.warn = warn end, run, name, continues)
end

return mutation
