/* Reading and writing files. Messages give the cause and leave naming the file to the caller. */

typedef struct tp_file tp_file;

/* Opens a regular file to read. */
tp_file *tp_file_open(const char *path);
int64_t tp_file_size(const tp_file *file);
tp_status tp_file_read(tp_file *file, int64_t offset, void *bytes, int64_t count);

/* How a file holds elements. Integers narrower than the tensor's dtype are widened. */
typedef struct {
    int width; /* in bytes */
    bool is_unsigned, big_endian;
} tp_encoding;

/* Reads row-major elements straight into a new tensor. The file's size is checked before anything is allocated. */
tp_tensor *tp_file_read_tensor(tp_file *file, int64_t offset, const tp_encoding *encoding, int rank,
                               const int64_t *shape, tp_dtype dtype, tp_device device);

/* Starts a file that replaces `path` all at once, when it is committed. A device or a pipe is written directly. */
tp_file *tp_file_create(const char *path);
tp_status tp_file_write(tp_file *file, const void *bytes, int64_t count);
/* Makes the next write start at the beginning, over what is there. */
tp_status tp_file_rewind(tp_file *file);
/* Writes the elements as stored, in row-major order. */
tp_status tp_file_write_tensor(tp_file *file, tp_tensor *x);
/* Waits for the disk, then gives the file its name. */
tp_status tp_file_commit(tp_file *file);
/* Frees the handle, and discards a file that was not committed. */
void tp_file_close(tp_file *file);

/* Makes `path` a symbolic link to `target`, replacing what was there. */
tp_status tp_link_make(const char *path, const char *target);

/* The Castagnoli checksum. */
uint32_t tp_crc32c(const void *bytes, size_t count);

/* The 128-bit XXH3 hash in hexadecimal, in a short-lived buffer. */
const char *tp_digest(const void *bytes, size_t count);

/* DLPack, without a copy. `managed` is a DLManagedTensorVersioned, or with `legacy` a DLManagedTensor. */

/* Waits for the device. The receiver calls the deleter once, on the thread that uses this library. */
void *tp_to_dlpack(tp_tensor *x, bool legacy);
/* Takes `managed` over, unless it fails. The producer's work on the memory must have finished. */
tp_tensor *tp_from_dlpack(void *managed, bool legacy);
