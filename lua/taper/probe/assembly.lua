-- What the assembler made of a kernel: its machine code, and its warnings.
local core = require "taper.internal.core"
local fs = require "taper.io.fs"

local assembly = {}

---The CUDA toolkit's folder.
---@return string
function assembly.toolkit()
  local home = os.getenv("CUDA_HOME") or os.getenv("CUDA_PATH")
  return home or not fs.kind("/usr/local/cuda") and os.getenv("CONDA_PREFIX") or "/usr/local/cuda"
end

---The lines of a log in which ptxas says that it slowed wgmma down, or ignored setmaxnreg. It calls them "info".
---@param log? string
---@return string[]
function assembly.warnings(log)
  local warnings = {}
  for line in (log or ""):gmatch("%(C75%d+%)[^\n]*") do
    warnings[#warnings + 1] = "ptxas: " .. line
  end
  return warnings
end

local function quoted(word) return "'" .. word:gsub("'", [['\'']]) .. "'" end

local function disassemble(path, hexadecimal)
  fs.write(path, (hexadecimal:gsub("..", function(digits) return string.char(tonumber(digits, 16)) end)))
  local command = ('PATH=%s:"$PATH" nvdisasm -c %s 2>&1'):format(quoted(assembly.toolkit() .. "/bin"), quoted(path))
  local pipe = assert(io.popen(command))
  local listing = pipe:read("*a")
  pipe:close()
  if listing:find("/*0000*/", 1, true) then return listing end
  return core.raise("sass: it needs the CUDA toolkit's nvdisasm, in the toolkit or on the PATH: %s", listing)
end

---@param cubin string in hexadecimal
---@return string
function assembly.sass(cubin)
  local folder = fs.scratch_folder()
  return core.finally(function() fs.remove(folder) end, disassemble, folder .. "/kernel.cubin", cubin)
end

return assembly
