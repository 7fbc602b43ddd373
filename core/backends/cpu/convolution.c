/* Convolutions as matrix products over unfolded windows, a bounded piece at a time. A row of a piece is one window of
 * one group, tap after tap, where a tap is a place in the kernel. The work is cut into units by its sizes alone, so the
 * results do not depend on the number of cores. */
#include "backends/cpu/cpu.h"

#include <limits.h>

enum {
    PIECE_ELEMENTS = 1 << 17,
    FEWEST_ROWS = 192, /* each product packs the weight anew, which this many rows pay for */
    MOST_ROWS = 2048,
    FEWEST_COLS = 256,
    ENOUGH_UNITS = 16,
    ALIGNMENT = 64
};

typedef struct {
    const tp_convolution *c;
    int part;
    tp_dtype dtype;
    char *parts[TP_CONVOLUTION_PARTS], *workspace;
    int64_t size, channels, filters; /* of an element, and of a group */
    int64_t across[TP_CONVOLUTION_DIMS], taps, windows;
    int64_t rows;                   /* of a piece */
    int64_t units, workers, length; /* a unit has `length` windows, or for the images so many slabs */
    int64_t unit_taps, sums;        /* for the weight: a unit has so many taps of one of `sums` partial sums */
} Job;

/* A slab is all that shares a place in the batch and along the first dimension. */
static int64_t slab_windows(const Job *job) { return job->across[1] * job->across[2]; }
static int64_t slab_pixels(const Job *job) { return (int64_t)job->c->image[1] * job->c->image[2]; }
static int64_t weight_bytes(const Job *job) { return job->c->filters * job->taps * job->channels * job->size; }
static int64_t reach(const tp_convolution *c, int d) { return (c->kernel[d] - 1) * (int64_t)c->dilation[d]; }

static Job job_of(const tp_call *call) {
    const tp_convolution_settings *settings = call->settings;
    const tp_convolution *c = &settings->c;
    Job job = {c,
               settings->part,
               settings->dtype,
               .workspace = call->workspace,
               tp_dtype_size(settings->dtype),
               c->channels / c->groups,
               c->filters / c->groups,
               .taps = 1,
               c->batch,
               .sums = 1};
    job.parts[job.part] = call->outputs->data;
    for (int i = 0; i < 2; i++) job.parts[tp_convolution_input(job.part, i)] = call->inputs[i].data;
    for (int d = 0; d < TP_CONVOLUTION_DIMS; d++) {
        job.windows *= job.across[d] = tp_convolution_windows(c, d);
        job.taps *= c->kernel[d];
    }
    job.unit_taps = job.part == TP_WEIGHT ? tp_min(job.taps, tp_ceil_div(FEWEST_COLS, job.channels)) : job.taps;
    job.rows = tp_min(tp_max(PIECE_ELEMENTS / (job.unit_taps * job.channels), FEWEST_ROWS), MOST_ROWS);
    job.length = job.rows = tp_min(job.rows, job.windows);
    job.units = tp_ceil_div(job.windows, job.length);
    if (job.part ==
        TP_IMAGES) { /* windows on a border are computed by both units, so those are long, or whole images */
        int64_t slabs = (int64_t)c->batch * c->image[0];
        job.length = tp_max(tp_ceil_div(job.rows, slab_windows(&job)) * c->stride[0], 8 * reach(c, 0));
        if (c->batch >= ENOUGH_UNITS) job.length = tp_round_up(job.length, c->image[0]);
        job.units = tp_ceil_div(slabs, job.length);
    } else if (job.part == TP_WEIGHT) {
        int64_t ranges = tp_ceil_div(job.taps, job.unit_taps);
        job.length *= tp_ceil_div(job.units, tp_ceil_div(ENOUGH_UNITS, ranges));
        job.sums = tp_ceil_div(job.windows, job.length);
        job.units = job.sums * ranges;
    }
    job.workers = tp_min(job.units, tp_thread_count());
    return job;
}

/* ---- Pieces ---- */

/* A worker's scratch: `pixels` (rows, taps) has the pixel that each tap falls on, or -1 for padding. */
typedef struct {
    int64_t *pixels;
    char *unfolded;
    int64_t first, rows, first_tap, taps;
} Piece;

static int64_t pixels_bytes(const Job *job) {
    return tp_round_up(job->rows * job->unit_taps * (int64_t)sizeof(int64_t), ALIGNMENT);
}

static int64_t scratch_bytes(const Job *job) {
    return pixels_bytes(job) + tp_round_up(job->rows * job->unit_taps * job->channels * job->size, ALIGNMENT);
}

/* The pixels under one window, which starts at `corner` of an image. */
static void locate_window(const tp_convolution *c, const Piece *piece, int64_t image, const int64_t *corner,
                          int64_t *pixels) {
    int64_t place[TP_CONVOLUTION_DIMS];
    for (int64_t d = TP_CONVOLUTION_DIMS - 1, rest = piece->first_tap; d >= 0; rest /= c->kernel[d--])
        place[d] = rest % c->kernel[d];
    for (int64_t tap = 0; tap < piece->taps; tap++) {
        int64_t found = image;
        bool inside = true;
        for (int d = 0; d < TP_CONVOLUTION_DIMS; d++) {
            int64_t at = corner[d] + place[d] * c->dilation[d];
            inside &= at >= 0 && at < c->image[d];
            found = found * c->image[d] + at;
        }
        pixels[tap] = inside ? found : -1;
        for (int d = TP_CONVOLUTION_DIMS - 1; d >= 0 && ++place[d] == c->kernel[d]; d--) place[d] = 0;
    }
}

/* Most windows lie clear of the padding, and each of those is a shifted copy of the first. */
static void locate(const Job *job, const Piece *piece) {
    const tp_convolution *c = job->c;
    const int64_t *model = NULL;
    int64_t model_start = 0;
    for (int64_t row = 0; row < piece->rows; row++) {
        int64_t image = piece->first + row, corner[TP_CONVOLUTION_DIMS], *pixels = piece->pixels + row * piece->taps;
        for (int d = TP_CONVOLUTION_DIMS - 1; d >= 0; image /= job->across[d--])
            corner[d] = image % job->across[d] * c->stride[d] - c->padding[d];
        int64_t start = image;
        bool clear = true;
        for (int d = 0; d < TP_CONVOLUTION_DIMS; d++) {
            clear &= corner[d] >= 0 && corner[d] + reach(c, d) < c->image[d];
            start = start * c->image[d] + corner[d];
        }
        if (clear && model) {
            for (int64_t tap = 0; tap < piece->taps; tap++) pixels[tap] = model[tap] + start - model_start;
            continue;
        }
        locate_window(c, piece, image, corner, pixels);
        if (clear) model = pixels, model_start = start;
    }
}

static char *pixel_of(const Job *job, int64_t pixel, int64_t group) {
    return job->parts[TP_IMAGES] + (pixel * job->c->channels + group * job->channels) * job->size;
}

static char *features_of(const Job *job, const Piece *piece, int64_t group) {
    return job->parts[TP_FEATURES] + (piece->first * job->c->filters + group * job->filters) * job->size;
}

static int64_t weight_offset(const Job *job, const Piece *piece, int64_t group) {
    return (group * job->filters * job->taps + piece->first_tap) * job->channels * job->size;
}

/* One float32 a pixel, as in a depthwise convolution, is too little to call a function for. */
static bool is_single(const Job *job) { return job->channels * job->size == sizeof(float); }

static void unfold(const Job *job, const Piece *piece, int64_t group) {
    const int64_t *pixels = piece->pixels, count = piece->rows * piece->taps, pitch = job->c->channels;
    if (is_single(job)) {
        const float *source = (const float *)pixel_of(job, 0, group);
        for (int64_t i = 0; i < count; i++)
            ((float *)piece->unfolded)[i] = pixels[i] < 0 ? 0 : source[pixels[i] * pitch];
        return;
    }
    size_t bytes = (size_t)(job->channels * job->size);
    for (int64_t i = 0; i < count; i++) {
        if (pixels[i] < 0)
            memset(piece->unfolded + i * bytes, 0, bytes);
        else
            memcpy(piece->unfolded + i * bytes, pixel_of(job, pixels[i], group), bytes);
    }
}

/* Adds the piece to those of its pixels that lie from `first` up to `end`. */
static void fold(const Job *job, const Piece *piece, int64_t group, int64_t first, int64_t end) {
    const int64_t *pixels = piece->pixels, count = piece->rows * piece->taps, pitch = job->c->channels;
    const int64_t bytes = job->channels * job->size;
    char *target = pixel_of(job, 0, group);
    bool single = is_single(job);
    for (int64_t i = 0; i < count; i++) {
        if (pixels[i] < first || pixels[i] >= end) continue;
        if (single)
            ((float *)target)[pixels[i] * pitch] += ((const float *)piece->unfolded)[i];
        else
            tp_blas_add(job->dtype, job->channels, piece->unfolded + i * bytes, target + pixels[i] * pitch * job->size);
    }
}

/* ---- The parts ---- */

static void features_unit(const Job *job, int64_t unit, Piece piece) {
    int64_t cols = job->taps * job->channels;
    piece.first = unit * job->length;
    piece.rows = tp_min(job->length, job->windows - piece.first);
    locate(job, &piece);
    for (int64_t group = 0; group < job->c->groups; group++) {
        unfold(job, &piece, group);
        tp_blas_multiply(job->dtype, piece.rows, job->filters, cols, (tp_blas_matrix){piece.unfolded, cols, false},
                         (tp_blas_matrix){job->parts[TP_WEIGHT] + weight_offset(job, &piece, group), cols, true},
                         features_of(job, &piece, group), job->c->filters, false);
    }
}

/* How many slabs of windows start before `place` of the image that holds `slab`, counting the images before it. */
static int64_t windows_before(const Job *job, int64_t slab, int64_t place) {
    const tp_convolution *c = job->c;
    int64_t count = tp_ceil_div(tp_max(slab % c->image[0] + place + c->padding[0], 0), c->stride[0]);
    return (slab / c->image[0] * job->across[0] + tp_min(count, job->across[0])) * slab_windows(job);
}

/* The unit owns its pixels, and computes every window that touches them. */
static void images_unit(const Job *job, int64_t unit, Piece piece) {
    const tp_convolution *c = job->c;
    int64_t slab = unit * job->length, last = tp_min(slab + job->length, (int64_t)c->batch * c->image[0]) - 1;
    int64_t first = slab * slab_pixels(job), end = (last + 1) * slab_pixels(job), cols = job->taps * job->channels;
    memset(pixel_of(job, first, 0), 0, (size_t)((end - first) * c->channels * job->size));
    int64_t stop = windows_before(job, last, 1);
    for (piece.first = windows_before(job, slab, -reach(c, 0)); piece.first < stop; piece.first += piece.rows) {
        piece.rows = tp_min(job->rows, stop - piece.first);
        locate(job, &piece);
        for (int64_t group = 0; group < c->groups; group++) {
            tp_blas_multiply(job->dtype, piece.rows, cols, job->filters,
                             (tp_blas_matrix){features_of(job, &piece, group), c->filters, false},
                             (tp_blas_matrix){job->parts[TP_WEIGHT] + weight_offset(job, &piece, group), cols, false},
                             piece.unfolded, cols, false);
            fold(job, &piece, group, first, end);
        }
    }
}

/* All partial sums but the first follow the workers' scratch. */
static char *partial_sum(const Job *job, int64_t sum) {
    return sum ? job->workspace + job->workers * scratch_bytes(job) + (sum - 1) * weight_bytes(job)
               : job->parts[TP_WEIGHT];
}

static void weight_unit(const Job *job, int64_t unit, Piece piece) {
    int64_t sum = unit % job->sums, start = sum * job->length, stop = tp_min(start + job->length, job->windows);
    piece.first_tap = unit / job->sums * job->unit_taps;
    piece.taps = tp_min(job->unit_taps, job->taps - piece.first_tap);
    int64_t cols = piece.taps * job->channels;
    for (piece.first = start; piece.first < stop; piece.first += piece.rows) {
        piece.rows = tp_min(job->rows, stop - piece.first);
        locate(job, &piece);
        for (int64_t group = 0; group < job->c->groups; group++) {
            unfold(job, &piece, group);
            tp_blas_multiply(job->dtype, job->filters, cols, piece.rows,
                             (tp_blas_matrix){features_of(job, &piece, group), job->c->filters, true},
                             (tp_blas_matrix){piece.unfolded, cols, false},
                             partial_sum(job, sum) + weight_offset(job, &piece, group), job->taps * job->channels,
                             piece.first > start);
        }
    }
}

static void add_sums(const void *context, int64_t filter) {
    const Job *job = context;
    int64_t cols = job->taps * job->channels, offset = filter * cols * job->size;
    for (int64_t sum = 1; sum < job->sums; sum++)
        tp_blas_add(job->dtype, cols, partial_sum(job, sum) + offset, partial_sum(job, 0) + offset);
}

/* ---- The routine ---- */

static void work(const void *context, int64_t worker) {
    static void (*const UNITS[])(const Job *, int64_t, Piece) = {images_unit, weight_unit, features_unit};
    const Job *job = context;
    char *scratch = job->workspace + worker * scratch_bytes(job);
    Piece piece = {(int64_t *)scratch, scratch + pixels_bytes(job), .taps = job->taps};
    for (int64_t unit = worker; unit < job->units; unit += job->workers) UNITS[job->part](job, unit, piece);
}

static tp_status prepare(tp_call *call) {
    Job job = job_of(call);
    if (job.taps * job.channels > INT_MAX)
        return tp_fail(TP_INVALID, "convolution: on the CPU, a filter must have under 2^31 elements");
    call->workspace_bytes = job.workers * scratch_bytes(&job) + (job.sums - 1) * weight_bytes(&job);
    return tp_blas_load();
}

static tp_status run(const tp_call *call) {
    Job job = job_of(call);
    tp_parallel(job.workers, work, &job);
    if (job.sums > 1) tp_parallel(job.c->filters, add_sums, &job);
    return TP_OK;
}

const tp_routine tp_cpu_convolutions[] = TP_CONVOLUTION_ROUTINES(prepare, run);
