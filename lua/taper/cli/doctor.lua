-- taper doctor: lists devices, libraries and the kernel cache, and says how to get what is missing.
local argparse = require "argparse"
local ffi = require "ffi"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local text = require "taper.internal.text"
local tp = require "taper"
local utf8 = require "taper.internal.utf8"

local C = core.C

-- Each check gives what it found, or nil and what to do.

local function first_line(command)
  local pipe = assert(io.popen(command .. " 2>/dev/null"))
  local line = pipe:read("*l")
  pipe:close()
  return line
end

local function processor()
  local _, info = pcall(fs.read, "/proc/cpuinfo")
  return ("%s, %s"):format(info:match("model name%s*: ([^\n]*)") or jit.arch, text.count(C.tp_thread_count(), "thread"))
end

local function gpu(index)
  local device = "cuda:" .. index
  local about = tp.cuda.properties(device)
  if tp.arange(0, 100, { device = device }):sum():item() ~= 4950 then return nil, "a test kernel gave a wrong sum" end
  return ("%s, compute capability %.1f, %d SMs, %s free of %s"):format(about.name, about.arch / 10, about.sm_count,
    text.bytes(about.free_bytes), text.bytes(about.total_bytes))
end

local function compiler()
  tp.compile(tp.exp)(tp.ones({ 1e5 }))
  local command = os.getenv("CC") or ""
  return first_line((command:find("%S") and "$CC" or "cc") .. " --version") or command
end

local function library(advice, ...)
  for _, name in ipairs({ ... }) do
    local file = C.tp_library_file(name)
    if file ~= nil then return ffi.string(file) end
  end
  return nil, advice
end

local function blas()
  tp.ones({ 2, 2 }):matmul(tp.ones({ 2, 2 }))
  return library("", "libopenblas.so.0", "libopenblas.so")
end

local function cache()
  local folder = ffi.string(C.tp_cache_folder())
  if C.tp_cache_check() ~= C.TP_OK then return nil, folder .. ": " .. ffi.string(C.tp_last_error()) end
  local files, bytes = fs.files(folder), 0
  for _, path in ipairs(files) do
    bytes = bytes + (fs.stat(path) or { size = 0 }).size
  end
  return ("%s: %s, %s; safe to delete"):format(folder, text.count(#files, "file"), text.bytes(bytes))
end

---Prints one line, and gives whether the check found its piece.
local function report(name, purpose, check, ...)
  local ok, found, advice = pcall(check, ...)
  if ok and found then
    print(("  %-12s %s"):format(name, utf8.printable(found)))
    return true
  end
  advice = tostring(ok and advice or found):gsub("^.-taper/cli/main%.lua:%d+: ", ""):gsub("^cuda: ", "")
  print(("  %-12s MISSING, needed for %s"):format(name, purpose))
  print(text.wrap(advice, 100, (" "):rep(15)))
  return false
end

return function(args)
  argparse("taper doctor", "Lists devices, libraries and the kernel cache, and says how to get what is missing.\n"
    .. "The exit status is 1 if something stops Taper from training on a device that is present."):parse(args)
  print(("Taper %s on %s, %s %s"):format(require "taper.internal.version", jit.version, jit.os, jit.arch))
  local faults = 0
  local function needed(...) faults = faults + (report(...) and 0 or 1) end

  print("\nDevices")
  report("cpu", "anything", processor)
  local gpus, why = tp.device_count("cuda")
  if gpus == 0 then report("cuda", "training on a GPU", error, why, 0) end
  for index = 0, gpus - 1 do
    needed("cuda:" .. index, "training on this GPU", gpu, index)
  end

  print("\nFor the CPU")
  needed("C compiler", "generated kernels", compiler)
  needed("OpenBLAS", "matrix products", blas)

  print("\nFor GPUs")
  local with_gpus = gpus > 0 and needed or report
  with_gpus("driver", "any use of a GPU", tp.cuda.version, "driver")
  with_gpus("NVRTC", "generated kernels, tp.kernel and tp.explain", tp.cuda.version, "nvrtc")
  with_gpus("cuBLASLt", "matrix products", tp.cuda.version, "cublaslt")
  report("cuDNN", "attention and convolutions; slower ones serve without it", tp.cuda.version, "cudnn")

  print("\nOptional")
  report("libedit", "line editing in the REPL", library, "install libedit2", "libedit.so.2", "libedit.so.0")
  report("Oniguruma", "tokenizers", library, "install libonig5", "libonig.so.5")
  report("libcurl", "downloading models", library, "install libcurl4", "libcurl.so.4", "libcurl-gnutls.so.4")
  report("DuckDB", "Parquet files", require("taper.data.parquet").library)
  report("MPI", "several processes", library, "install openmpi-bin", "libmpi.so.40", "libmpi.so.12", "libmpich.so.12")
  report("NCCL", "several GPUs", library, "install libnccl2, from NVIDIA", "libnccl.so.2")

  print("\nKernel cache")
  needed("folder", "quick starts", cache)
  print(faults == 0 and "\nReady to train." or ("\n%s to mend."):format(text.count(faults, "problem")))
  return faults == 0 and 0 or 1
end
