/* Our own matrix product for Hopper, and the rules that a GEMM's configuration must keep. */

enum {
    TP_GEMM_AUTO, /* the default of all three kinds of choice */
    TP_GEMM_MULTISTAGE,
    TP_GEMM_TMA,
    TP_GEMM_TMA_PINGPONG,
    TP_GEMM_TMA_COOPERATIVE,
    TP_GEMM_CPASYNC_COOPERATIVE
};
enum { TP_GEMM_EPILOGUE_DIRECT = 1, TP_GEMM_EPILOGUE_TMA };
enum { TP_GEMM_PERSISTENT = 1, TP_GEMM_STREAM_K };

typedef struct {
    int arch;        /* the device's compute capability, such as 90 */
    int kernel_arch; /* the one that the kernel is written for; 0 means `arch` */
    tp_dtype a, b, out;
    int tile[3]; /* m, n, k */
    int stages;  /* 0 means automatic */
    int cluster[3];
    int schedule, epilogue_schedule, tile_scheduler;
    bool a_column_major, b_column_major;
    bool fast_accumulation; /* FP8 sums stay in the tensor cores, which keep about 14 bits */
    bool watchdog;          /* a wait of some seconds traps */
} tp_gemm_config;

/* ---- Rules. They need no GPU. ---- */

enum { TP_GEMM_KERNEL_SCHEDULES, TP_GEMM_EPILOGUE_SCHEDULES, TP_GEMM_TILE_SCHEDULERS };

/* The name of a choice of one of those kinds; NULL past the last. */
const char *tp_gemm_choice_name(int kind, int choice);
/* Fails, with the reason as the last error, if the config breaks a rule. */
tp_status tp_gemm_check(const tp_gemm_config *config);
int64_t tp_gemm_smem_per_stage(const tp_gemm_config *config);
/* All the stages' bytes. Automatic stages are as many as fit. */
tp_status tp_gemm_smem(const tp_gemm_config *config, int64_t *bytes);
/* The most elements that one access can take along rows of `leading` elements; 0 stands for any length. */
int tp_gemm_default_alignment(tp_dtype dtype, int64_t leading);
/* `asked` is 0 for the default. Asking for more than `widest` fails, unless `fit` is set and it is a multiple. */
tp_status tp_gemm_alignment(int asked, int widest, bool fit, int *alignment);

/* ---- The kernel ---- */

/* Fails if the config breaks a rule or is not one that we build. Needs no GPU. */
tp_status tp_gemm_builds(const tp_gemm_config *config);

typedef struct {
    int stages, threads;
    int shared_bytes; /* stages and epilogue */
    int local_bytes;  /* of a thread's stack, spills included */
    const char *log;  /* NVRTC's and the assembler's; valid until the next tp_gemm_build */
} tp_gemm_report;

/* Compiles in parallel, into the disk cache. Needs NVRTC but no GPU. */
tp_status tp_gemm_build(int count, const tp_gemm_config *configs, bool bias, tp_gemm_report *reports);

/* a (m, k) times b (k, n), plus `bias` (n) unless that is NULL, with no gradient. An operand is copied first if it is
 * not in the config's layout with rows aligned to 16 bytes. With `library`, cuBLASLt does the product instead. */
tp_tensor *tp_gemm_matmul(tp_tensor *a, tp_tensor *b, tp_tensor *bias, const tp_gemm_config *config, bool library);

typedef struct {
    int candidate;  /* from 0 */
    double seconds; /* of one call */
} tp_gemm_timing;

/* Times tp_gemm_matmul by each config for about `seconds`, and the best few four times as long. The first config stands
 * for cuBLASLt, which wins a near tie. `ranking` receives all `count`, the winner first. */
tp_status tp_gemm_race(tp_tensor *a, tp_tensor *b, tp_tensor *bias, int count, const tp_gemm_config *configs,
                       double seconds, tp_gemm_timing *ranking);

/* Makes later products of these sizes, and of the config's dtypes, layouts and accumulation, use the config (or with
 * `library`, cuBLASLt) on this kind of card, in every process that shares the cache folder. */
tp_status tp_gemm_save(tp_device device, const int64_t sizes[3], bool bias, const tp_gemm_config *config, bool library);
enum { TP_GEMM_UNTUNED, TP_GEMM_OURS_WON, TP_GEMM_LIBRARY_WON };
/* Says which of those holds for such products, and if ours won, replaces the config's choices with the winner's. */
tp_status tp_gemm_saved(tp_device device, const int64_t sizes[3], bool bias, tp_gemm_config *config, int *winner);

/* Whether what is compiled from now on uses our kernel for untuned products where it is known to be faster,
 * and whether tp_transposes_fp8. */
void tp_gemm_set_automatic(bool on);
/* When a product in a compiled function takes the kernel that reads it as its epilogue. */
enum { TP_GEMM_EPILOGUES_AUTO, TP_GEMM_EPILOGUES_NEVER, TP_GEMM_EPILOGUES_ALWAYS };
/* For what is compiled from now on. ALWAYS takes every epilogue that can be built with the config's choices. */
tp_status tp_gemm_set_epilogues(int mode, const tp_gemm_config *config);
