#include "backends/cpu/compile.h"

#include "backends/cpu/cpu.h"
#include "base/disk.h"
#include "base/library.h"
#include "compiler/cache.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *const FLAGS[] = {"-std=c11",        "-O3",     "-march=native",        "-fopenmp-simd",
                                    "-fno-math-errno", "-fwrapv", "-fno-trapping-math",   "-fPIC",
                                    "-shared",         "-pipe",   "-fno-strict-aliasing", "-s"};
enum { COMMAND_BYTES = 1024, MOST_WORDS = COMMAND_BYTES / 2 };

typedef struct {
    void *library;
    void (*entry)(const int64_t *words, int64_t block);
} Function;

/* ---- The compiler ---- */

static struct {
    char command[COMMAND_BYTES], path[PATH_MAX];
    const char *words[MOST_WORDS]; /* of the command */
    int argument_count;
    tp_hash identity; /* of the command, the flags and the processor */
} compiler;

static bool is_program(const char *path, struct stat *about) {
    return !stat(path, about) && S_ISREG(about->st_mode) && !access(path, X_OK);
}

static bool find_program(const char *name, char path[PATH_MAX], struct stat *about) {
    if (strchr(name, '/')) return snprintf(path, PATH_MAX, "%s", name) < PATH_MAX && is_program(path, about);
    for (const char *folder = getenv("PATH"); folder && *folder; folder += *folder == ':') {
        int length = (int)strcspn(folder, ":");
        snprintf(path, PATH_MAX, "%.*s/%s", length, folder, name);
        if (is_program(path, about)) return true;
        folder += length;
    }
    return false;
}

/* -march=native makes code for this processor alone, and a home folder may be shared between machines. */
static void hash_processor(tp_hash *key) {
    static const char *const fields[] = {"model", "flags", "Features", "CPU part"};
    FILE *info = fopen("/proc/cpuinfo", "re");
    if (!info) return;
    char *line = NULL;
    size_t room = 0;
    while (getline(&line, &room, info) > 1)
        for (int i = 0; i < TP_LENGTH(fields); i++)
            if (!strncmp(line, fields[i], strlen(fields[i]))) tp_hash_text(key, line);
    free(line);
    fclose(info);
}

/* The size and date of each program in the command stand for its version, so that a warm cache starts no process. */
static tp_status find_compiler(void) {
    if (compiler.argument_count) return TP_OK;
    const char *chosen = getenv("CC");
    if (!chosen || !chosen[strspn(chosen, " \t")]) chosen = "cc";
    if (snprintf(compiler.command, COMMAND_BYTES, "%s", chosen) >= COMMAND_BYTES)
        return tp_fail(TP_INVALID, "CC is longer than %d bytes: put the command in a script", COMMAND_BYTES - 1);
    tp_hash key = {0};
    int count = 0;
    char *rest = NULL, path[PATH_MAX];
    for (char *word = strtok_r(compiler.command, " \t", &rest); word; word = strtok_r(NULL, " \t", &rest)) {
        struct stat about = {0};
        if (!find_program(word, count ? path : compiler.path, &about) && !count)
            return tp_fail(TP_UNAVAILABLE,
                           "kernels for the CPU need a C compiler, and '%s' was not found: install gcc or clang, or "
                           "set CC",
                           word);
        tp_hash_text(&key, word);
        tp_hash_word(&key, (uint64_t)about.st_size);
        tp_hash_word(&key, (uint64_t)about.st_mtime);
        compiler.words[count++] = word;
    }
    for (int i = 0; i < TP_LENGTH(FLAGS); i++) tp_hash_text(&key, FLAGS[i]);
    hash_processor(&key);
    compiler.identity = key;
    compiler.argument_count = count;
    return TP_OK;
}

/* ---- One run of it, in a folder of its own ---- */

typedef struct {
    char folder[PATH_MAX - 16], source[PATH_MAX], library[PATH_MAX], log[PATH_MAX];
} Scratch;

static tp_status no_scratch(const char *folder, int error) {
    return tp_fail(TP_UNAVAILABLE, "cannot compile a kernel in %s (%s): free some space, or set TMPDIR", folder,
                   strerror(error));
}

static tp_status make_scratch(Scratch *scratch) {
    const char *parent = getenv("TMPDIR");
    if (!parent || !*parent) parent = "/tmp";
    snprintf(scratch->folder, sizeof scratch->folder, "%s%s/taper-XXXXXX", *parent == '/' ? "" : "./", parent);
    if (!mkdtemp(scratch->folder)) return no_scratch(parent, errno);
    snprintf(scratch->source, PATH_MAX, "%s/kernel.c", scratch->folder);
    snprintf(scratch->library, PATH_MAX, "%s/kernel.so", scratch->folder);
    snprintf(scratch->log, PATH_MAX, "%s/log", scratch->folder);
    return TP_OK;
}

/* The errno if a compiler failed for want of room, else 0. On a full disk its log may have been lost too. */
static int shortage(const Scratch *scratch, const char *log) {
    enum { LEAST_ROOM = 1 << 18 };
    struct statvfs disk;
    if (strstr(log, strerror(EDQUOT))) return EDQUOT;
    bool tight = !statvfs(scratch->folder, &disk) && disk.f_blocks && disk.f_bavail * disk.f_frsize < LEAST_ROOM;
    return tight || strstr(log, strerror(ENOSPC)) ? ENOSPC : 0;
}

/* Ours, with `tmpdir` for TMPDIR. A compiler passes the paths of its temporary files on to its assembler and linker,
 * to which a relative one could be an option. The caller frees the list. */
static char **environment_with(char *tmpdir) {
    size_t count = 0, kept = 0;
    while (environ && environ[count]) count++;
    char **list = tp_calloc(count + 2, sizeof *list);
    for (size_t i = 0; list && i < count; i++)
        if (strncmp(environ[i], "TMPDIR=", strlen("TMPDIR=")) != 0) list[kept++] = environ[i];
    if (list) list[kept] = tmpdir;
    return list;
}

/* Returns an errno. */
static int spawn(const char *const *arguments, char *const *environment, const char *log, pid_t *child) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log, O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
    posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
    /* In a group of its own it outlives Ctrl-C, which the next op then reports as an interruption. */
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
    int error = posix_spawn(child, compiler.path, &files, &attributes, (char *const *)arguments, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return error;
}

static tp_status run_compiler(const tp_module *module, const char *source, const Scratch *scratch) {
    FILE *file = fopen(scratch->source, "we");
    bool written = file && fputs(source, file) >= 0;
    if (!file || fclose(file) || !written) return no_scratch(scratch->folder, errno);

    const char *contraction = module->exact ? "-ffp-contract=off" : "-ffp-contract=fast";
    const char *last[] = {contraction, scratch->source, "-o", scratch->library, "-lm", NULL};
    const char *arguments[MOST_WORDS + TP_LENGTH(FLAGS) + TP_LENGTH(last)];
    memcpy(arguments, compiler.words, sizeof compiler.words);
    memcpy(arguments + compiler.argument_count, FLAGS, sizeof FLAGS);
    memcpy(arguments + compiler.argument_count + TP_LENGTH(FLAGS), last, sizeof last);
    pid_t child = 0;
    char tmpdir[PATH_MAX];
    snprintf(tmpdir, sizeof tmpdir, "TMPDIR=%s", scratch->folder);
    char **environment = environment_with(tmpdir);
    if (!environment) return TP_OUT_OF_MEMORY;
    int error = spawn(arguments, environment, scratch->log, &child), outcome = 0;
    free(environment);
    if (tp_disk_full(error)) return no_scratch(scratch->folder, error);
    if (error)
        return tp_fail(TP_UNAVAILABLE, "cannot start the C compiler %s (%s): install gcc or clang, or set CC",
                       compiler.path, strerror(error));
    while (waitpid(child, &outcome, 0) < 0 && errno == EINTR) continue;
    if (!outcome && !chmod(scratch->library, S_IRWXU)) return TP_OK;

    size_t bytes = 0;
    char *log = tp_private_file_read(scratch->log, &bytes);
    error = shortage(scratch, log ? log : "");
    tp_status status = error ? no_scratch(scratch->folder, error)
                             : tp_source_rejected(compiler.path, module->name, log ? log : "", module->source);
    free(log);
    return status;
}

/* ---- Modules ---- */

static void *open_entry(tp_hash key) {
    char path[PATH_MAX];
    tp_cache_path(key, path);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL); /* the loader ignores the checksum at the end */
}

static tp_status build(const tp_module *module, const char *source, tp_hash key, void **library) {
    Scratch scratch;
    TP_TRY(make_scratch(&scratch));
    tp_status status = run_compiler(module, source, &scratch);
    if (!status) {
        size_t bytes = 0;
        char *code = tp_private_file_read(scratch.library, &bytes);
        if (code && tp_cache_store(key, code, bytes)) *library = open_entry(key);
        free(code);
        if (!*library) *library = dlopen(scratch.library, RTLD_NOW | RTLD_LOCAL);
        if (!*library)
            status = tp_fail(TP_FAILED,
                             "cannot load the kernel %s (%s): set TAPER_CACHE_DIR to a folder that you can write to "
                             "and run programs from",
                             module->name, dlerror());
    }
    tp_path_remove(scratch.folder);
    return status;
}

static tp_status compile_one(void *modules, int index) {
    tp_module *module = ((tp_module **)modules)[index];
    Function *function = module->function = tp_calloc(1, sizeof *function);
    char *source = function ? tp_source_expand(module->source) : NULL;
    if (!source) return tp_failure();
    tp_hash key = compiler.identity;
    tp_hash_word(&key, module->exact);
    tp_hash_text(&key, source);

    size_t bytes = 0;
    char *intact = tp_cache_load(key, &bytes);
    if (intact) function->library = open_entry(key);
    free(intact);
    tp_status status = function->library ? TP_OK : build(module, source, key, &function->library);
    free(source);
    if (!status && tp_library_symbol(function->library, module->name, &function->entry))
        return tp_fail(TP_FAILED, "a kernel's source does not define %s", module->name);
    module->resident_blocks = tp_thread_count();
    return status;
}

tp_status tp_cpu_compile(tp_device device, int count, tp_module *const *modules) {
    TP_TRY(find_compiler());
    for (int i = 0; i < count; i++) modules[i]->function = NULL;
    tp_status status = tp_compile_each(count, compile_one, (void *)modules);
    for (int i = 0; status && i < count; i++) tp_cpu_unload(device, modules[i]);
    return status;
}

void tp_cpu_unload(tp_device device, tp_module *module) {
    (void)device;
    Function *function = module->function;
    if (function && function->library) dlclose(function->library);
    free(function);
    module->function = NULL;
}

typedef struct {
    const Function *function;
    const int64_t *words;
} Launch;

static void run_block(const void *context, int64_t block) {
    const Launch *launch = context;
    launch->function->entry(launch->words, block);
}

tp_status tp_cpu_launch(tp_device device, const tp_module *module, int64_t blocks, const int64_t *words, int count) {
    (void)device, (void)count;
    tp_parallel(blocks, run_block, &(Launch){module->function, words});
    return TP_OK;
}
