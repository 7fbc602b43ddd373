local support = require "spec.support"

local function under(variables, code)
  code = code or "io.write(tp.dist.rank(), ' of ', tp.dist.size(), ', local ', tp.dist.local_rank())"
  return (support.run(("env %s %s -e %s"):format(variables, support.quote(support.command), support.quote(code))))
end

describe("a launcher's variables", function()
  it("give the rank and the size", function()
    for variables, expected in pairs({
      ["PMI_RANK=1 PMI_SIZE=2"] = "1 of 2, local 1",
      ["PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1"] = "5 of 8, local 1",
      ["PMI_RANK=5 PMI_SIZE=8 SLURM_LOCALID=2"] = "5 of 8, local 2",
      ["PMIX_RANK=3 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1"] = "3 of 4, local 1",
      ["PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0"] = "0 of 1, local 0",
      ["SLURM_PROCID=0 SLURM_LOCALID=0"] = "0 of 1, local 0",
      ["WORLD_SIZE=1 RANK=0"] = "0 of 1, local 0",
    }) do
      assert.equal(expected, under(variables))
    end
  end)

  it("are refused by name where they show a job but do not describe it", function()
    for variables, named in pairs({
      ["PMIX_RANK=1"] = "PMIX_RANK",
      ["PMIX_RANK=0"] = "PMIX_RANK",
      ["PMI_RANK=1"] = "PMI_RANK",
      ["PMI_SIZE=2"] = "PMI_SIZE",
      ["PMI_SIZE=2 PMI_RANK=2"] = "PMI_SIZE",
      ["OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=x"] = "OMPI_COMM_WORLD_SIZE",
      ["WORLD_SIZE=2 RANK=0"] = "WORLD_SIZE",
      ["MV2_COMM_WORLD_SIZE=2"] = "MV2_COMM_WORLD_SIZE",
      ["PMI_ID=0"] = "PMI_ID",
      ["PALS_RANKID=1"] = "PALS_RANKID",
      ["ALPS_APP_PE=1"] = "ALPS_APP_PE",
    }) do
      assert.matches(named .. " says that a launcher started this process", under(variables))
    end
    assert.matches("PMIX_RANK says", under("PMIX_RANK=1", "tp.dist.all_reduce(tp.ones({ 1 }))"))
    assert.matches("PMIX_RANK says", under("PMIX_RANK=1", "tp.dist.parallel(nn.Linear(1, 1))"))
  end)
end)
