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

ffi.cdef [[
int tp_flock(int descriptor, int operation) asm("flock");
int tp_fileno(void *stream) asm("fileno");
]]
local LOCK_EXCLUSIVE = 2

local hub = {}

local function setting(name)
  local value = os.getenv(name)
  return value ~= "" and value or nil
end

local function cache_root()
  local home = setting("HF_HOME") or (setting("XDG_CACHE_HOME") or "~/.cache") .. "/huggingface"
  local root = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or home .. "/hub"
  if not root:find("^~/") then return root end
  return (setting("HOME") or core.raise("set HOME or HF_HOME for the model cache")) .. root:sub(2)
end

local YES = { ["1"] = true, on = true, yes = true, ["true"] = true }

local function is_offline() return YES[(setting("HF_HUB_OFFLINE") or ""):lower()] end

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

local function send(request)
  request.token, request.seconds = setting("HF_TOKEN"), tonumber(setting("HF_HUB_DOWNLOAD_TIMEOUT") or "") or 30
  return http.send(request)
end

local HEADERS = { "x-repo-commit", "x-linked-etag", "etag", "x-linked-size", "content-length", "x-error-code" }

local function escaped(name)
  return (name:gsub("[^%w._-]", function(byte) return ("%%%02X"):format(byte:byte()) end))
end

---A redirect within the hub, as for a renamed model, is followed. One to where the data lies already has the facts.
local function ask(self, name)
  local endpoint = (setting("HF_ENDPOINT") or "https://huggingface.co"):gsub("/+$", "")
  local url = ("%s/%s/resolve/%s/%s"):format(endpoint, self.name, self.commit or escaped(self.revision), escaped(name))
  for _ = 1, 10 do
    local response = send({ url = url, wanted = HEADERS })
    local within = response.location and response.location:sub(1, #endpoint + 1) == endpoint .. "/"
    if not within or response.headers["x-linked-size"] then return response, url end
    url = response.location
  end
  file.refuse(self.name, "the hub redirects without end")
end

local function explain(self, response)
  local hint = response.status == 0 and "check the network, or give a folder"
    or response.status < 500 and response.status ~= 429 and "check the name and revision; gated models need HF_TOKEN"
    or "try again later"
  local cause = response.status == 0 and response.failure or "HTTP status " .. response.status
  file.refuse(self.name, "it is not a folder here, and the hub did not give it (%s); %s", cause, hint)
end

-- ---- Filling the cache ----

---Appends to what an interrupted download left, or starts over if the server will not resume.
local function download(self, name, url, blob, size)
  local partial = blob .. ".incomplete"
  local offset = (fs.stat(partial) or { size = 0 }).size
  offset = offset < size and offset or 0
  local output = fs.open(partial, offset > 0 and "ab" or "wb")
  local response = core.finally(function() output:close() end, meter, self.name .. ": " .. name, size, function(update)
    local function progress(bytes) update(offset + bytes) end
    local sent = send({ url = url, output = output, offset = offset, size = size, progress = progress })
    local code = fs.attempt(output, "flush")
    if code then sent.failure = fs.cause(code) end
    return sent
  end)
  if response.failure and offset > 0 and (response.status == 200 or response.status == 416) then
    fs.remove(partial)
    return download(self, name, url, blob, size)
  end
  local got = assert(fs.stat(partial)).size
  if response.failure or got ~= size then
    file.refuse(
      self.name,
      "the download of %s to %s stopped at %d of %d bytes (%s); run again to resume",
      name,
      self.cache,
      got,
      size,
      response.failure or "the server sent another size"
    )
  end
  fs.sync(partial)
  fs.rename(partial, blob)
end

---Under the lock that Hugging Face's clients take, so that two processes never write one blob.
local function fetch_blob(self, name, url, etag, size)
  local root, model = file.split(self.cache)
  local locks, blob = root .. ".locks/" .. model, self.cache .. "/blobs/" .. etag
  fs.mkdir(locks)
  fs.mkdir(self.cache .. "/blobs")
  local lock = fs.open(("%s/%s.lock"):format(locks, etag), "ab")
  core.finally(function() lock:close() end, function()
    ffi.C.tp_flock(ffi.C.tp_fileno(lock), LOCK_EXCLUSIVE)
    if not fs.kind(blob) then download(self, name, url, blob, size) end
  end)
end

local function is_commit(text) return type(text) == "string" and #text == 40 and not text:find("%X") end

local function cached(self, kind, name) return ("%s/%s/%s/%s"):format(self.cache, kind, self.commit, name) end

local function fetch(self, name)
  local response, url = ask(self, name)
  local headers = response.headers
  if not self.commit and is_commit(headers["x-repo-commit"]) then
    self.commit = headers["x-repo-commit"]
    write_in_new_folder(self.cache .. "/refs/" .. self.revision, self.commit)
  end
  if response.status == 404 and self.commit and (headers["x-error-code"] or "EntryNotFound") == "EntryNotFound" then
    return write_in_new_folder(cached(self, ".no_exist", name), "")
  end
  if response.failure then explain(self, response) end
  local etag = (headers["x-linked-etag"] or headers.etag or ""):gsub("^W/", ""):match('^"?([%w-]+)"?$')
  local size = tonumber((headers["x-linked-size"] or headers["content-length"] or ""):match("^%d+$") or "")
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
  if not (present("snapshots") or present(".no_exist") or local_only or is_offline()) then fetch(self, name) end
  return present("snapshots") and cached(self, "snapshots", name) or nil
end

---Like find, but a missing file is an error.
---@param name string
---@return string
function Files:need(name)
  local offline = self.cache and is_offline() and " in the cache, and HF_HUB_OFFLINE is set" or ""
  local path = self:find(name)
  if not path then file.refuse(self.name, "it has no %s%s", name, offline) end
  return path --[[@as string]]
end

local function is_plain(part)
  return part:find("^[%w_][%w._-]*$") and not part:find("..", 1, true) and not part:find("--", 1, true)
end

---A folder, or else a model on the hub named OWNER/NAME. What the cache has is used without asking the hub.
---@param source string
---@param revision string a branch, a tag or a commit
---@return taper.ModelFiles
function hub.open(source, revision)
  local kind = fs.kind(source)
  if kind == "folder" then return setmetatable({ name = source:gsub("(.)/+$", "%1") }, Files) end
  if kind then file.refuse(source, "it is a file; give the model's folder") end
  local owner, model = source:match("^([^/]+)/([^/]+)$")
  if not (owner and is_plain(owner) and is_plain(model)) then
    file.refuse(source, "there is no such folder, and a model on the hub is named like openai-community/gpt2")
  end
  for part in (revision .. "/"):gmatch("([^/]*)/") do
    if not is_plain(part) then file.refuse(source, '"%s" is not a revision', revision) end
  end
  local self = { name = source, revision = revision, cache = ("%s/models--%s--%s"):format(cache_root(), owner, model) }
  local ref = self.cache .. "/refs/" .. revision
  local commit = fs.kind(ref) == "file" and fs.read(ref, 40) or revision
  self.commit = is_commit(commit) and commit or nil
  return setmetatable(self, Files)
end

return hub
