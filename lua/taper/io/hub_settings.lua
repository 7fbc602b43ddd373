-- The environment variables that Hugging Face's clients read, with their meanings there.
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"

local settings = {}

local function variable(name)
  local value = os.getenv(name)
  return value ~= "" and value or nil
end

local YES = { ["1"] = true, on = true, yes = true, ["true"] = true }

local function is_set(name) return YES[(variable(name) or ""):lower()] end

---The path with HOME for a leading "~", or nil if that is unknown.
local function expanded(path)
  if not path:find("^~/") then return path end
  return variable("HOME") and variable("HOME") .. path:sub(2)
end

local function home() return variable("HF_HOME") or (variable("XDG_CACHE_HOME") or "~/.cache") .. "/huggingface" end

---The folder that holds every model's cache.
---@return string
function settings.cache()
  return expanded(variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or home() .. "/hub")
    or core.raise("set HOME or HF_HOME for the model cache")
end

---The name of the variable that forbids asking the hub, if one does.
---@return string?
function settings.offline()
  for _, name in ipairs({ "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE" }) do
    if is_set(name) then return name end
  end
end

---The hub's address, without a closing slash.
---@return string
function settings.endpoint() return ((variable("HF_ENDPOINT") or "https://huggingface.co"):gsub("/+$", "")) end

---The token from the environment, or else from the file that `hf auth login` writes.
---@return string?
function settings.token()
  if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") then return nil end
  local token = variable("HF_TOKEN") or variable("HUGGING_FACE_HUB_TOKEN")
  local path = not token and expanded(variable("HF_TOKEN_PATH") or home() .. "/token")
  token = (token or path and fs.kind(path) == "file" and file.read(path) or ""):gsub("%s", "")
  return token ~= "" and token or nil
end

---How many seconds the server may stay silent.
---@return integer
function settings.timeout()
  local given = variable("HF_HUB_DOWNLOAD_TIMEOUT") or "30"
  local seconds = tonumber(given)
  if not (seconds and seconds > 0) then core.raise("HF_HUB_DOWNLOAD_TIMEOUT must be seconds, not %q", given) end
  return math.ceil(math.min(seconds --[[@as number]], 86400))
end

return settings
