/* The process and its surroundings: signals, the terminal, and the file system. */

/* Between these two, SIGINT and SIGTERM only leave a note for tp_stop_signal. So do SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2
 * and SIGXCPU, unless they are ignored or handled. Ctrl-C pressed again a second or more later ends the process at
 * once. The handlers that were there before come back at the end. */
void tp_stop_watch_begin(void);
void tp_stop_watch_end(void);
/* The number of the signal that arrived since tp_stop_watch_begin, or 0. */
int tp_stop_signal(void);

/* The columns of the terminal behind a file descriptor, or 0 if it is no terminal. */
int tp_terminal_columns(int descriptor);

/* An errno in words, which for a full disk say what to do. */
const char *tp_system_cause(int error);

enum { TP_PATH_ABSENT, TP_PATH_FILE, TP_PATH_FOLDER, TP_PATH_OTHER };

typedef struct {
    int kind;
    int64_t size;
    uint64_t device, inode;
} tp_path_info;

/* Follows links. With TP_PATH_ABSENT, tp_last_error() says why. */
void tp_path_describe(const char *path, tp_path_info *info);
/* The names in a folder, in no order, each ended by a zero byte. Valid until the next call. */
const char *tp_folder_names(const char *path, int *bytes);
/* Makes the folder and its parents. */
tp_status tp_folder_make(const char *path);
/* Makes a new folder under TMPDIR. Its path is valid until the next call. */
const char *tp_folder_scratch(void);
/* Removes a file, or a folder with all that is in it. Links are not followed, and an absent path is no error. */
tp_status tp_path_remove(const char *path);
/* Waits until a file's contents, or a folder's entries, are on the disk. */
tp_status tp_path_sync(const char *path);
/* Takes an exclusive lock on a file or a folder without waiting, and gives a descriptor for tp_path_unlock, or minus
 * the errno: EWOULDBLOCK if another process has it. The lock also ends with the process. */
int tp_path_lock(const char *path);
void tp_path_unlock(int descriptor);
/* Cuts a file to its first `bytes`. */
tp_status tp_path_truncate(const char *path, int64_t bytes);

/* A file of `bytes` bytes as read-only memory, which the system reads in as it is touched. */
const void *tp_file_map(const char *path, int64_t bytes);
void tp_file_unmap(const void *start, int64_t bytes);
/* Starts reading part of a mapped file in the background. */
void tp_file_prefetch(const void *start, int64_t bytes);
