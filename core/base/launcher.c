/* Who this process is in its job, from the variables that launchers set. */
#include "base/base.h"

typedef struct {
    const char *size, *rank, *local_rank;
    int fewest; /* srun also starts plain single processes */
} Launcher;

/* Open MPI's, MPICH's and Slurm's. mpirun inside a Slurm job sets both its own and Slurm's, so the order matters. */
static const Launcher LAUNCHERS[] = {
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", 1},
    {"PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", 1},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", 2},
};

static int number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? (int)tp_min(tp_max(strtol(text, NULL, 10), 0), INT32_MAX) : 0;
}

static const Launcher *launcher(void) {
    for (int i = 0; i < TP_LENGTH(LAUNCHERS); i++)
        if (number_in(LAUNCHERS[i].size) >= LAUNCHERS[i].fewest && getenv(LAUNCHERS[i].local_rank))
            return &LAUNCHERS[i];
    return NULL;
}

bool tp_dist_launched(void) { return launcher(); }

int tp_dist_rank(void) {
    const Launcher *found = launcher();
    return found ? number_in(found->rank) : 0;
}

int tp_dist_size(void) {
    const Launcher *found = launcher();
    return found ? number_in(found->size) : 1;
}

int tp_dist_local_rank(void) {
    const Launcher *found = launcher();
    return found ? number_in(found->local_rank) : 0;
}
