-- Files and folders. Every failure is an error that names the path and the cause.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file_io = require "taper.io.file"

local C, raise = core.C, core.raise

local fs = {}

local KINDS = { [C.TP_PATH_FILE] = "file", [C.TP_PATH_FOLDER] = "folder", [C.TP_PATH_OTHER] = "other" }

local function checked(path)
  if type(path) ~= "string" or path:find("%z") then raise("expected a path, got %s", arguments.describe(path)) end
  return path
end

---The error number that Lua's io functions give, in words, which for a full disk say what to do.
---@param code integer?
---@return string
function fs.cause(code) return ffi.string(C.tp_system_cause(code)) end

---What is at a path, following links; or nil and the reason. Two paths to one file have the same `id`.
---@param path string
---@return {kind: "file"|"folder"|"other", size: integer, id: string}?, string?
function fs.stat(path)
  local info = ffi.new("tp_path_info")
  C.tp_path_describe(checked(path), info)
  if info.kind == C.TP_PATH_ABSENT then return nil, ffi.string(C.tp_last_error()) end
  return { kind = KINDS[info.kind], size = tonumber(info.size), id = tostring(info.device) .. tostring(info.inode) }
end

---What is at a path, or nil.
---@param path string
---@return "file"|"folder"|"other"|nil
function fs.kind(path)
  local info = fs.stat(path)
  return info and info.kind
end

---Whether two paths lead to one existing file or folder.
---@param a? string
---@param b? string
---@return boolean
function fs.same(a, b)
  local first, second = a and fs.stat(a), b and fs.stat(b)
  return first and second and first.id == second.id or false
end

---The names in a folder, sorted.
---@param path string
---@return string[]
function fs.list(path)
  local bytes, names = ffi.new("int[1]"), {}
  local text = core.pointer(C.tp_folder_names, checked(path), bytes)
  for name in ffi.string(text, bytes[0]):gmatch("%Z+") do
    names[#names + 1] = name
  end
  table.sort(names)
  return names
end

local function walk(path, files, seen)
  local info, why = fs.stat(path)
  if not info then raise("%s", why) end
  if info.kind == "file" then files[#files + 1] = path end
  if info.kind ~= "folder" or seen[info.id] then return files end
  seen[info.id] = true
  for _, name in ipairs(fs.list(path)) do
    if name:sub(1, 1) ~= "." then walk(path:gsub("/$", "") .. "/" .. name, files, seen) end
  end
  return files
end

---The paths of the files at or below `path`, sorted, without hidden files and folders.
---@param path string
---@return string[]
function fs.files(path) return walk(path, {}, {}) end

---Makes a folder and its parents, unless they exist.
---@param path string
function fs.mkdir(path) core.attempt(C.tp_folder_make, checked(path)) end

---Makes a new folder under TMPDIR that only this user can enter, and gives its path.
---@return string
function fs.scratch_folder() return ffi.string(core.pointer(C.tp_folder_scratch)) end

---Removes a file, or a folder with all that is in it, if it exists.
---@param path string
function fs.remove(path) core.attempt(C.tp_path_remove, checked(path)) end

---Waits until a file's contents, or a folder's entries, are on the disk.
---@param path string
function fs.sync(path) core.attempt(C.tp_path_sync, checked(path)) end

---Cuts a file to its first `bytes`.
---@param path string
---@param bytes integer
function fs.truncate(path, bytes)
  core.attempt(C.tp_path_truncate, checked(path), arguments.integer("truncate", "the size", bytes))
end

local EWOULDBLOCK, held = 11, {}

---Calls `fn(...)` while this process alone holds an existing file or folder, and refuses if another process holds it.
---A process that is killed holds nothing. Calls may nest.
---@param path string
---@param fn function
---@param ... any
---@return any ...
function fs.holding(path, fn, ...)
  local info, why = fs.stat(path)
  if not info then raise("%s", why) end
  if held[info.id] or info.kind == "other" then return fn(...) end
  local lock = C.tp_path_lock(path)
  if lock == -EWOULDBLOCK then file_io.refuse(path, "another run is using it; wait for that one, or choose another") end
  if lock < 0 then core.warn("cannot lock %s (%s), so let no other run use it", path, fs.cause(-lock)) end
  held[info.id] = true
  return core.finally(function()
    held[info.id] = nil
    if lock >= 0 then C.tp_path_unlock(lock) end
  end, fn, ...)
end

---Moves a file, in place of any at `to`.
---@param from string
---@param to string
function fs.rename(from, to)
  local ok, _, code = os.rename(checked(from), checked(to))
  if not ok then raise("cannot write %s: %s", to, fs.cause(code)) end
end

---io.open, with an error in place of nil.
---@param path string
---@param mode? openmode "rb" by default
---@return file*
function fs.open(path, mode)
  local file, _, code = io.open(checked(path), mode or "rb")
  if not file then raise("cannot open %s: %s", path, fs.cause(code)) end
  return file
end

---Writes to an open file, flushes it or closes it, and gives the errno if that fails.
---@param stream file*
---@param method "write"|"flush"|"close"
---@param ... string
---@return integer?
function fs.attempt(stream, method, ...)
  local _, _, code = stream[method](stream, ...)
  return code
end
-- The JIT repeats a call that fails, and the second call succeeds because the first dropped the buffer.
jit.off(fs.attempt)

---A file's bytes, or the first `limit` of them.
---@param path string
---@param limit? integer
---@return string
function fs.read(path, limit)
  local file = fs.open(path)
  local _, why = file:read(0)
  local bytes, later = file:read(limit or "*a")
  file:close()
  if why or later then raise("cannot read %s: %s", path, why or later) end
  return bytes or ""
end

---Replaces a file's contents at once: whatever happens, it holds either the old bytes or the new.
---@param path string
---@param bytes string
---@param count? integer unused: it is the second result in `fs.write(path, text:gsub(a, b))`
function fs.write(path, bytes, count)
  if type(count) ~= "number" then arguments.no_more("fs.write", "(path, bytes)", count) end
  file_io.write(checked(path), bytes)
end

return arguments.strict(fs, "fs.")
