-- A model's files: in a folder, or on the Hugging Face hub by way of the cache that its own clients use.
--
--   models--OWNER--NAME/refs/main              the commit
--   models--OWNER--NAME/snapshots/COMMIT/FILE  a link to ../../blobs/ETAG
--   models--OWNER--NAME/.no_exist/COMMIT/FILE  the hub has no such file
local ffi = require "ffi"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local http = require "taper.io.http"
local meter = require "taper.io.meter"
local settings = require "taper.io.hub_settings"

ffi.cdef [[int tp_usleep(unsigned microseconds) asm("usleep");]]

local EWOULDBLOCK = 11

local hub = {}

local function sleep(seconds)
  local wake = core.C.tp_clock() + seconds
  while core.C.tp_clock() < wake do
    ffi.C.tp_usleep(20000)
  end
end
jit.off(sleep) -- so that Ctrl-C stops it

local function write_in_new_folder(path, text)
  fs.mkdir((file.split(path)))
  file.write(path, text)
end

---@class taper.ModelFiles
---@field name string the folder or the model
---@field package cache? string the model's folder in the cache
---@field package revision? string
---@field package commit? string once known, every file comes from it
local Files = {}
Files.__index = Files

-- ---- Asking the hub ----

local HEADERS =
  { "x-repo-commit", "x-linked-etag", "etag", "x-linked-size", "content-length", "x-error-code", "retry-after" }

local BUSY = { [408] = true, [429] = true, [500] = true, [502] = true, [503] = true, [504] = true }
local MOST_RETRIES, LONGEST_WAIT = 5, 300

---Sends a request, and again while the hub is busy: after the time that it asks for, or after 1, 2, 4... seconds.
local function send(self, request)
  request.token, request.seconds, request.wanted = settings.token(), settings.timeout(), HEADERS
  for retry = 0, MOST_RETRIES do
    local response = http.send(request)
    local wait = tonumber((response.headers["retry-after"] or ""):match("^%d+$") or 2 ^ retry)
    if not BUSY[response.status] or retry == MOST_RETRIES or wait > LONGEST_WAIT then return response end
    core.warn("%s: the hub is busy (HTTP status %d); trying again in %d s", self.name, response.status, wait)
    sleep(wait)
  end
end

local function escaped(name)
  return (name:gsub("[^%w._-]", function(byte) return ("%%%02X"):format(byte:byte()) end))
end

---The response to a HEAD for a file, and its URL. A redirect within the hub, as for a renamed model, is followed. One
---to where the data lies is not, since it carries the size and the etag itself.
local function request_headers(self, name)
  local endpoint = settings.endpoint()
  local url = ("%s/%s/resolve/%s/%s"):format(endpoint, self.name, self.commit or escaped(self.revision), escaped(name))
  for _ = 1, 10 do
    local response = send(self, { url = url })
    local within = response.location and response.location:sub(1, #endpoint + 1) == endpoint .. "/"
    if not within or response.headers["x-linked-size"] then return response, url end
    url = response.location
  end
  file.refuse(self.name, "the hub redirects without end")
end

local function refuse_response(self, response)
  local hint = response.status == 0 and "check the network, or give a folder"
    or not BUSY[response.status] and "check the name and revision; gated models need HF_TOKEN"
    or "try again later"
  local cause = response.status == 0 and response.failure or "HTTP status " .. response.status
  file.refuse(self.name, "it is not a folder here, and the hub did not give it (%s); %s", cause, hint)
end

-- ---- Filling the cache ----

local function size_of(path) return (fs.stat(path) or { size = 0 }).size end

---Writes the rest of a file after its first `offset` bytes, and gives the response.
local function receive(self, url, path, offset, size, update)
  local output = fs.open(path, offset > 0 and "ab" or "wb")
  local function progress(bytes) update(offset + bytes) end
  return core.finally(function() output:close() end, function()
    local response = send(self, { url = url, output = output, offset = offset, size = size, progress = progress })
    local code = fs.attempt(output, "flush")
    if code then file.refuse(path, "cannot write it: %s; run again to resume", fs.cause(code)) end
    return response
  end)
end

---Continues what an earlier download left, and resumes after a dropped connection. It starts over if the server will
---not resume, and gives up after several tries in a row that get no further.
local function download(self, name, url, blob, size)
  local partial, furthest, stalls = blob .. ".incomplete", 0, 0
  meter(self.name .. ": " .. name, size, function(update)
    local offset = size_of(partial) < size and size_of(partial) or 0
    while true do
      local response = receive(self, url, partial, offset, size, update)
      local got, status = size_of(partial), response.status
      if got == size and not response.failure then return end
      furthest, stalls = math.max(furthest, got), got > furthest and 0 or stalls + 1
      if not response.failure or stalls == MOST_RETRIES or status >= 400 and status ~= 416 then
        local format = "the download of %s to %s stopped at %d of %d bytes (%s); run again to resume"
        file.refuse(self.name, format, name, self.cache, got, size, response.failure or "the server sent another size")
      end
      if status == 0 then sleep(2 ^ stalls / 2) end
      local will_not_resume = offset > 0 and (status == 200 or status == 416)
      offset = (will_not_resume or got >= size) and 0 or got
    end
  end)
  fs.sync(partial)
  fs.rename(partial, blob)
end

---Waits for the lock on a file, and gives its descriptor. A client may delete the file as it lets go, and a lock on a
---deleted file keeps nobody out.
local function take_lock(path)
  while true do
    fs.open(path, "ab"):close()
    local lock = core.C.tp_path_lock(path)
    if lock >= 0 then
      if assert(fs.stat("/proc/self/fd/" .. lock)).id == (fs.stat(path) or {}).id then return lock end
      core.C.tp_path_unlock(lock)
    elseif lock == -EWOULDBLOCK then
      core.warn("waiting for another download, which holds %s", path)
    elseif fs.kind(path) then
      file.refuse(path, "cannot lock it: %s; set HF_HUB_CACHE to a folder on a disk that has locks", fs.cause(-lock))
    end
    sleep(0.1)
  end
end

---Downloads a blob under the lock that Hugging Face's clients take, so that two processes never write it at once.
local function fetch_blob(self, name, url, etag, size)
  local root, model = file.split(self.cache)
  local locks, blob = root .. ".locks/" .. model, self.cache .. "/blobs/" .. etag
  if fs.kind(blob) then return end
  fs.mkdir(locks)
  fs.mkdir(self.cache .. "/blobs")
  local lock = take_lock(("%s/%s.lock"):format(locks, etag))
  core.finally(function() core.C.tp_path_unlock(lock) end, function()
    if not fs.kind(blob) then download(self, name, url, blob, size) end
  end)
end

local function is_commit(text) return type(text) == "string" and #text == 40 and not text:find("%X") end

local function cached(self, kind, name) return ("%s/%s/%s/%s"):format(self.cache, kind, self.commit, name) end

local function fetch(self, name)
  local response, url = request_headers(self, name)
  local headers = response.headers
  if not self.commit and is_commit(headers["x-repo-commit"]) then
    self.commit = headers["x-repo-commit"]
    write_in_new_folder(self.cache .. "/refs/" .. self.revision, self.commit)
  end
  if response.status == 404 and headers["x-error-code"] == "EntryNotFound" and self.commit then
    return write_in_new_folder(cached(self, ".no_exist", name), "")
  end
  -- A mirror's bare 404 may be a passing fault, so it is believed but not kept in the cache that others read.
  if response.status == 404 and not headers["x-error-code"] and self.commit then return end
  if response.failure then refuse_response(self, response) end
  local etag = (headers["x-linked-etag"] or headers.etag or ""):gsub("^W/", ""):match('^"?([%w-]+)"?$')
  local length = headers["x-linked-size"] or not response.location and headers["content-length"] -- not a redirect's own
  local size = tonumber((length or ""):match("^%d+$") or "")
  if not (self.commit and etag and size) then
    file.refuse(self.name, "the server gave no commit, etag or size for %s; is HF_ENDPOINT a hub?", name)
  end
  fetch_blob(self, name, url, etag, size)
  fs.mkdir(cached(self, "snapshots", ""))
  file.link(cached(self, "snapshots", name), "../../blobs/" .. etag)
end

-- ---- Finding files ----

---The path of one of the model's files, or nil if it has none of that name.
---@param name string
---@param local_only? boolean do not ask the hub
---@return string?
function Files:find(name, local_only)
  if not self.cache then return fs.kind(self.name .. "/" .. name) and self.name .. "/" .. name or nil end
  local function present(kind) return self.commit and fs.kind(cached(self, kind, name)) end
  if not (present("snapshots") or present(".no_exist") or local_only or settings.offline()) then fetch(self, name) end
  return present("snapshots") and cached(self, "snapshots", name) or nil
end

---Like find, but a missing file is an error.
---@param name string
---@return string
function Files:need(name)
  local offline = self.cache and settings.offline()
  local path = self:find(name)
  if not path and offline then file.refuse(self.name, "it has no %s in the cache, and %s is set", name, offline) end
  if not path then file.refuse(self.name, "it has no %s", name) end
  return path --[[@as string]]
end

local function is_hub_name(part)
  return part:find("^[%w_][%w._-]*$") and not part:find("..", 1, true) and not part:find("--", 1, true)
end

---A folder, or else a model on the hub named OWNER/NAME. What the cache has is used without asking the hub.
---@param source string
---@param revision string a branch, a tag or a commit
---@return taper.ModelFiles
function hub.open(source, revision)
  local kind = fs.kind(source)
  if kind == "folder" and revision ~= "main" then
    file.refuse(source, 'it is a folder, and the revision "%s" is for a model on the hub', revision)
  end
  if kind == "folder" then return setmetatable({ name = source:gsub("(.)/+$", "%1") }, Files) end
  if kind then file.refuse(source, "it is a file; give the model's folder") end
  local owner, model = source:match("^([^/]+)/([^/]+)$")
  if not (owner and is_hub_name(owner) and is_hub_name(model)) then
    file.refuse(source, "there is no such folder, and a model on the hub is named like openai-community/gpt2")
  end
  for part in (revision .. "/"):gmatch("([^/]*)/") do
    if not is_hub_name(part) then file.refuse(source, '"%s" is not a revision', revision) end
  end
  local self = { name = source, revision = revision }
  self.cache = ("%s/models--%s--%s"):format(settings.cache(), owner, model)
  local ref = self.cache .. "/refs/" .. revision
  local commit = fs.kind(ref) == "file" and fs.read(ref, 40) or revision
  self.commit = is_commit(commit) and commit or nil
  return setmetatable(self, Files)
end

return hub
