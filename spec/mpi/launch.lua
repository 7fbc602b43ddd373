-- Starts jobs on this machine, over shared memory and the loopback.
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local support = require "spec.support"
local tp = require "taper"

local launch = {}

local SETTINGS = {
  "OMPI_ALLOW_RUN_AS_ROOT=1",
  "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
  "OMPI_MCA_rmaps_base_oversubscribe=1",
  "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
  "OMPI_MCA_hwloc_base_binding_policy=none",
  "OMPI_MCA_mpi_yield_when_idle=1",
  "OMPI_MCA_orte_allowed_exit_without_sync=1", -- so that a rank can vanish, and Taper has to notice
  "OMPI_MCA_plm=isolated",
  "OMPI_MCA_oob_tcp_if_include=lo",
  "OMPI_MCA_pml=ob1",
  "OMPI_MCA_btl=self,vader",
  "NCCL_SOCKET_IFNAME=lo",
  "NCCL_IB_DISABLE=1",
  "TAPER_THREADS=" .. (os.getenv("TAPER_THREADS") or 1), -- more compile a GPU's kernels sooner
}

-- NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own.
local AS_A_HOST = 'NCCL_HOSTID="rank$OMPI_COMM_WORLD_RANK$PMI_RANK" exec "$0" "$@"'
-- mpirun may return while a rank that it killed still holds the run's folder, so each also holds a lock to wait for.
local ALIVE = 'exec 9<"$RANKS_ALIVE"; flock --shared 9; '

---Runs `taper` with these arguments on `ranks` ranks. Gives the output and the exit status, which is 124 after a hang.
function launch.taper(ranks, ...)
  local alive = support.file("alive", "")
  local words = { "env", "RANKS_ALIVE=" .. alive, unpack(SETTINGS) }
  local mpirun, wrapper = os.getenv("MPIRUN") or "mpirun", ALIVE .. AS_A_HOST
  for _, word in ipairs({ "timeout", 120, mpirun, "-n", ranks, "sh", "-c", wrapper, support.command, ... }) do
    words[#words + 1] = word
  end
  local output, status = support.run(words)
  support.succeed({ "flock", "--wait", 60, alive, "true" })
  return output, status
end

---Runs Lua source on `ranks` ranks, and fails unless all succeed. Gives the output.
function launch.succeed(ranks, source, ...)
  local output, status = launch.taper(ranks, support.file("job.lua", source), ...)
  assert(status == 0, output)
  return output
end

local PRELUDE = [[
local tp, testing, GPT = require "taper", require "taper.testing", require "taper.models.gpt"
tp.set_default_device(...)
local dist, nn = tp.dist, tp.nn
local rank, size = dist.rank(), dist.size()
local function eager(fn) return fn end
]]

---launch.succeed on a device, after lines that name what most jobs use.
function launch.check(ranks, device, source) return launch.succeed(ranks, PRELUDE .. source, device) end

---The losses in a run's log.
function launch.losses(log)
  local list = {}
  for line in fs.read(log):gmatch("[^\n]+") do
    list[#list + 1] = json.decode(line).loss
  end
  return tp.tensor(list)
end

return launch
