-- The list of the C tensors that Lua's handles own, oldest first, by which they are freed. Each entry holds its handle
-- weakly beside the C pointer: a sweep releases the pointers whose handles have gone, and a scope releases the entries
-- added since it began. This replaces finalisers, which cost more than a small op and may run late.
local ffi = require "ffi"
local C = require "taper.internal.library"
local new_table = require "table.new"

local ledger = {}

local WEAK = { __mode = "v" }
local Pointers = ffi.typeof("tp_tensor *[?]")

-- Both count from 1. handles[0] is an unreferenced table: once it has gone, the collector has run.
local count, room = 0, 1024
local handles, pointers = setmetatable(new_table(room, 0), WEAK), Pointers(room + 1)

-- We run the collector after this many new tensors for each KiB of its heap. It sees only a tenth of the host memory
-- that a tensor takes, so left alone it lets dead ones pile up; much sooner, it would cost as much as a small op. The
-- ledger's own entries do not count as heap, or their growth would put off each collection further.
local NEW_PER_KIB, ENTRIES_PER_KIB, collect_at = 20, 64, math.huge

---@class taper.OpenScope
---@field before integer how many entries are older than the scope
---@field outer? taper.OpenScope

---@type taper.OpenScope?
local innermost

local function grow()
  local more_handles, more_pointers = setmetatable(new_table(2 * room, 0), WEAK), Pointers(2 * room + 1)
  for i = 0, count do
    more_handles[i], more_pointers[i] = handles[i], pointers[i]
  end
  handles, pointers, room = more_handles, more_pointers, 2 * room
end

---Notes that the new handle `x` owns a reference to `pointer`.
---@param x ffi.cdata*
---@param pointer ffi.cdata*
function ledger.add(x, pointer)
  if count == room then grow() end
  count = count + 1
  handles[count], pointers[count] = x, pointer
end

---Releases the tensors from `first` to `last` whose handles have gone, and moves the others down to follow `kept`.
---@return integer kept the position of the last of them
local function release_lost(first, last, kept)
  for i = first, last do
    local x, pointer = handles[i], pointers[i]
    if x then
      kept = kept + 1
      handles[i], pointers[i] = nil, nil
      handles[kept], pointers[kept] = x, pointer
    else
      C.tp_release(pointer)
    end
  end
  return kept
end

---Sweeps what is older than the scope, and gives where the rest starts and how many were kept.
---@param scope? taper.OpenScope
---@return integer, integer
local function sweep_before(scope)
  if not scope then return 1, 0 end
  local first, kept = sweep_before(scope.outer)
  local last = math.min(scope.before, count)
  scope.before = release_lost(first, last, kept)
  return math.max(first, last + 1), scope.before
end

---Releases the tensors whose handles the collector has taken since the last sweep.
function ledger.sweep()
  ---@diagnostic disable-next-line: param-type-mismatch
  if count > collect_at and collectgarbage("isrunning") then collectgarbage() end
  if handles[0] then return end
  handles[0] = {}
  local first, kept = sweep_before(innermost)
  count = release_lost(first, count, kept)
  collect_at = 2 * count + NEW_PER_KIB * (collectgarbage("count") - room / ENTRIES_PER_KIB)
end

---Opens a scope, and returns what ledger.close needs.
---@return taper.OpenScope? outer
function ledger.open()
  local outer = innermost
  innermost = { before = count, outer = outer }
  return outer
end

---Ends the innermost scope, and releases its tensors but for those that are kept or are keys of `spared`.
---@param outer? taper.OpenScope
---@param spared table
---@param traced boolean whether this is the end of a trace, for the error that a freed handle gives
function ledger.close(outer, spared, traced)
  local before = math.min(assert(innermost).before, count)
  innermost = outer
  for i = before + 1, count do
    local x = handles[i]
    if x and not x.kept_ and not spared[x] then
      x.ptr_, x.traced_, handles[i] = nil, traced, nil
    end
  end
  count = release_lost(before + 1, count, before)
end

return ledger
