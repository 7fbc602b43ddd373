/* This process's place in a job of several, from the environment variables that launchers set. */
#include "base/base.h"

typedef struct {
    const char *size, *rank;
    const char *local_ranks[4]; /* the first of these that is set */
    bool alone_too;             /* whether a job of one rank uses MPI; srun also starts plain processes */
} Launcher;

/* Open MPI's, PMI's (MPICH, Intel MPI, MVAPICH, Cray, srun --mpi=pmi2) and Slurm's. mpirun inside a Slurm job sets both
 * its own and Slurm's, so the order matters. */
static const Launcher LAUNCHERS[] = {
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_LOCAL_RANK"}, true},
    {"PMI_SIZE", "PMI_RANK", {"MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "PMI_LOCAL_RANK", "SLURM_LOCALID"}, true},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", {"SLURM_LOCALID"}, false},
};

/* The variable as a count, or -1 if it is unset or is no count. */
static int count_in(const char *variable) {
    const char *text = variable ? getenv(variable) : NULL;
    char *end = NULL;
    long count = text && *text ? strtol(text, &end, 10) : -1;
    return count < 0 || count > INT32_MAX || *end ? -1 : (int)count;
}

static int local_rank_of(const Launcher *launcher) {
    int found = -1;
    for (int i = 0; i < TP_LENGTH(launcher->local_ranks) && found < 0; i++) found = count_in(launcher->local_ranks[i]);
    return found;
}

static const Launcher *launcher(void) {
    for (const Launcher *each = LAUNCHERS; each < LAUNCHERS + TP_LENGTH(LAUNCHERS); each++) {
        int size = count_in(each->size), rank = count_in(each->rank);
        bool is_job = size > 1 || (size == 1 && each->alone_too && count_in(each->local_ranks[0]) >= 0);
        if (is_job && rank >= 0 && rank < size) return each;
    }
    return NULL;
}

/* A variable that shows a job of several ranks, or NULL. PMIx gives no size, so only srun's can show a job of one. */
static const char *sign_of_job(void) {
    static const char *const SIZES[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS",
                                        "MV2_COMM_WORLD_SIZE"};
    static const char *const RANKS[] = {"PMIX_RANK", "PMI_RANK",    "OMPI_COMM_WORLD_RANK",
                                        "PMI_ID",    "PALS_RANKID", "ALPS_APP_PE"};
    bool alone = false;
    for (int i = 0; i < TP_LENGTH(SIZES); i++) {
        if (count_in(SIZES[i]) > 1) return SIZES[i];
        alone |= count_in(SIZES[i]) == 1;
    }
    for (int i = 0; i < TP_LENGTH(RANKS); i++)
        if (getenv(RANKS[i]) && !(alone && count_in(RANKS[i]) == 0)) return RANKS[i];
    /* PyTorch's convention, which torchrun, DeepSpeed and Kubeflow follow. They start no MPI. */
    return count_in("WORLD_SIZE") > 1 && count_in("RANK") >= 0 ? "WORLD_SIZE" : NULL;
}

tp_status tp_dist_check_launcher(void) {
    const char *variable = launcher() ? NULL : sign_of_job();
    if (!variable) return TP_OK;
    return tp_fail(TP_UNAVAILABLE,
                   "%s says that a launcher started this process, but not one whose rank and size Taper can use. Start "
                   "the job with mpirun or srun, or unset the launcher's variables to run alone",
                   variable);
}

bool tp_dist_launched(void) { return launcher(); }

int tp_dist_rank(void) {
    const Launcher *found = launcher();
    return found ? count_in(found->rank) : 0;
}

int tp_dist_size(void) {
    const Launcher *found = launcher();
    return found ? count_in(found->size) : 1;
}

/* Launchers that do not say number the ranks of one machine in a row, so the rank still spreads them over its GPUs. */
int tp_dist_local_rank(void) {
    const Launcher *found = launcher();
    return !found ? 0 : local_rank_of(found) >= 0 ? local_rank_of(found) : count_in(found->rank);
}
