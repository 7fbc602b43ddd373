-- Training on several processes, which mpirun or srun started. In a single process everything here works, and loads
-- neither MPI nor NCCL.
local arguments = require "taper.internal.arguments"
local collectives = require "taper.dist.collectives"

local dist = {
  all_gather = collectives.all_gather,
  all_reduce = collectives.all_reduce,
  barrier = collectives.barrier,
  broadcast = collectives.broadcast,
  build = require("taper.dist.owners").build,
  local_rank = collectives.local_rank,
  parallel = require "taper.dist.parallel",
  rank = collectives.rank,
  reduce_scatter = collectives.reduce_scatter,
  set_timeout = collectives.set_timeout,
  size = collectives.size,
}

return arguments.strict(dist)
