-- What a run records about itself, so that it can be told from others and repeated.
local Experiment = require "taper.lab.experiment"
local cuda = require "taper.cuda"
local digest = require "taper.io.digest"
local dist = require "taper.dist"
local file = require "taper.io.file"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local hub = require "taper.io.hub"
local saved = require "taper.lab.saved"
local sources = require "taper.train.sources"

local provenance = {}

---The model of a GPU, or of the processor.
---@param device string
---@return string
function provenance.hardware(device)
  if device ~= "cpu" then return cuda.properties(device).name end
  return fs.read("/proc/cpuinfo", 4096):match("model name%s*: ([^\n]*)") or jit.arch
end

local function versions(device)
  local found = { taper = require "taper.internal.version", luajit = jit.version }
  for _, library in ipairs(device ~= "cpu" and { "driver", "nvrtc", "cublaslt", "cudnn" } or {}) do
    found[library] = cuda.version(library)
  end
  return found
end

---The files that a run reads, besides its data: their paths by role.
---@param options table<string, any>
---@return table<string, string>
function provenance.inputs(options)
  local paths, tokenizer = sources.paths(Experiment.sources(options), options.precision), options.tokenizer
  if tokenizer and tokenizer ~= "bytes" then
    paths.tokenizer = fs.kind(tokenizer) == "file" and tokenizer or hub.open(tokenizer, "main"):need("tokenizer.json")
  end
  for _, path in ipairs(options.init and saved.files(options.init) or {}) do
    paths["init " .. select(2, file.split(path))] = path
  end
  return paths
end

---The path and the hash of each of those files.
---@param options table<string, any>
---@param known? table<string, string> hashes by path, of large files that need not be read again
---@return table<string, {path: string, xxh128: string}>
function provenance.files(options, known)
  local files = {}
  for role, path in pairs(provenance.inputs(options)) do
    local hash = known and known[path] or digest.file(path)
    if known and not flags.is_file(path) then known[path] = hash end
    files[role] = { path = path, xxh128 = hash }
  end
  return files
end

---Refuses outputs that would replace one of those files.
---@param outputs taper.Outputs
---@param paths table<string, string> by role
function provenance.spare(outputs, paths)
  for role, path in pairs(paths) do
    outputs:spare("--" .. role:match("^%a+"):gsub("recipe", "precision"), path)
  end
end

---@class taper.lab.Provenance
---@field options table<string, any> every one that is set
---@field files table<string, {path: string, xxh128: string}> by role
---@field data? {examples: integer, checksum: integer}
---@field parameters integer
---@field ranks integer
---@field hardware string
---@field versions table<string, string>

---@param experiment taper.lab.Experiment
---@param known? table<string, string> as for provenance.files
---@return taper.lab.Provenance
function provenance.of(experiment, known)
  local options, loader = experiment.options, assert(experiment.parts.data)
  local state = loader.state_dict and loader:state_dict()
  return {
    options = flags.remembered(options),
    files = provenance.files(options, known),
    data = state and { examples = state.examples, checksum = state.checksum },
    parameters = experiment.parts.model:num_parameters(),
    ranks = dist.size(),
    hardware = provenance.hardware(options.device),
    versions = versions(options.device),
  }
end

return provenance
