-- Starts jobs on this machine, over shared memory.
local support = require "spec.support"

local launch = {}

local SETTINGS = {
  "OMPI_ALLOW_RUN_AS_ROOT=1",
  "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
  "OMPI_MCA_rmaps_base_oversubscribe=1",
  "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
  "OMPI_MCA_hwloc_base_binding_policy=none",
  "OMPI_MCA_mpi_yield_when_idle=1",
  "OMPI_MCA_plm=isolated",
  "OMPI_MCA_oob_tcp_if_include=lo",
  "OMPI_MCA_pml=ob1",
  "OMPI_MCA_btl=self,vader",
  "NCCL_SOCKET_IFNAME=lo",
  "TAPER_THREADS=1",
}

---Runs `taper` with these arguments on `ranks` ranks. Gives the output and the exit status, which is 124 after a hang.
function launch.taper(ranks, ...)
  local words = { "env", unpack(SETTINGS) }
  for _, word in ipairs({ "timeout", 120, os.getenv("MPIRUN") or "mpirun", "-n", ranks, support.command, ... }) do
    words[#words + 1] = word
  end
  return support.run(words)
end

---Runs Lua source on `ranks` ranks, and fails unless all succeed. Gives the output.
function launch.succeed(ranks, source, ...)
  local output, status = launch.taper(ranks, support.file("job.lua", source), ...)
  assert(status == 0, output)
  return output
end

return launch
