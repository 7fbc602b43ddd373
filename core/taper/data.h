/* What reading a dataset needs: streams of unpacked bytes, and worker processes. */

typedef struct tp_reader tp_reader;

/* Opens a file or a pipe. Its bytes are unpacked if they are gzip or zstd, whatever its name. */
tp_reader *tp_reader_open(const char *path);
/* Gives how many bytes it read, which is fewer than `count` only at the end, or -1 on failure. */
int64_t tp_reader_read(tp_reader *reader, void *bytes, int64_t count);
/* How much of the file itself has been read; 0 for a pipe. */
int64_t tp_reader_offset(tp_reader *reader);
void tp_reader_close(tp_reader *reader);

typedef struct {
    int id; /* of the process; 0 in the child itself */
    int pipe;
} tp_child;

/* Forks. The child must not use a GPU, and ends with tp_child_exit, or with its parent. */
tp_status tp_child_start(tp_child *child);
/* In the child: sends `count` as an int64_t and then the bytes, and ends the process. */
void tp_child_exit(const tp_child *child, const void *bytes, int64_t count);
/* In the parent: waits for exactly `count` of the bytes sent. */
tp_status tp_child_read(const tp_child *child, void *bytes, int64_t count);
/* In the parent: ends the child, if it still runs. */
void tp_child_close(const tp_child *child);
