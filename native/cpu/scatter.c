// Scatter-add: adds rows of dy to the rows of dx that the indices name, without atomics. The rows
// of dx are grouped into buckets that fit the cache, and a counting sort orders the indices by
// bucket. A task then sums one bucket in double, in the order of the indices, and writes it once.
#include "cpu/iterator.h"
#include "cpu/streaming.h"
#include "cpu/tile.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

enum { DX, DY, INDICES, WEIGHTS, HITS, BOUNDS };
enum { MAX_HITS_AHEAD = 16, PREFETCH_BYTES = 3072, BUCKET_ROWS = 1 << NNC_HIT_ROW_BITS };

// One use of a row of dx: the position of the index, and in the low bits the row within its bucket.
typedef int64_t hit;

INLINE int64_t position_of(hit hit) { return hit >> NNC_HIT_ROW_BITS; }

INLINE int64_t row_of(hit hit) { return hit & (BUCKET_ROWS - 1); }

// Bucket b has the hits from bounds[b] to bounds[b + 1].
INLINE int64_t *bounds_of(const kernel_call *call, int64_t chunk) {
    const nnc_scatter *scatter = call->arguments;
    return (int64_t *)call->operands[BOUNDS] + chunk * (scatter->bucket_count + 1);
}

// A stable counting sort of one chunk of the indices, by bucket.
static void sort_task(const void *job, int64_t chunk) {
    const kernel_call *call = job;
    const nnc_scatter *scatter = call->arguments;
    const int64_t *indices = (const int64_t *)call->operands[INDICES];
    hit *hits = (hit *)call->operands[HITS];
    int64_t rows = scatter->row_count, shift = scatter->bucket_shift,
            *bounds = bounds_of(call, chunk);
    int64_t first = chunk * scatter->chunk_length,
            end = min64(first + scatter->chunk_length, scatter->index_count);

    memset(bounds, 0, (scatter->bucket_count + 1) * sizeof *bounds);
    for (int64_t i = first; i < end; i++)
        bounds[(indices[i] + (indices[i] < 0 ? rows : 0)) >> shift]++;
    bounds[0] += first;
    for (int64_t b = 0; b < scatter->bucket_count; b++) bounds[b + 1] += bounds[b];
    for (int64_t i = end - 1; i >= first; i--) {
        int64_t row = indices[i] + (indices[i] < 0 ? rows : 0);
        hits[--bounds[row >> shift]] = i << NNC_HIT_ROW_BITS | (row & ((1 << shift) - 1));
    }
}

typedef struct {
    real totals[NNC_MAX_BUCKET_ELEMENTS + LANES], staged[NNC_TILE_CAPACITY + LANES];
    bool is_hit[BUCKET_ROWS]; // other rows have no totals, and are 0
} workspace;

// One tile of columns of one bucket.
typedef struct {
    const nnc_scatter *scatter;
    char *dx, *dy;
    const double *weights;
    int64_t columns;
    workspace *memory;
} bucket;

INLINE char *source_of(bucket bucket, hit hit, int64_t sources, int64_t stride) {
    int64_t source = position_of(hit);
    return bucket.dy + (__builtin_expect(source < sources, 1) ? source : source % sources) * stride;
}

INLINE void add_terms(real *totals, const char *row, int64_t c, int64_t count, bool narrow,
                      real weight, mask keeps) {
    vec term = narrow ? load_widened((float *)row + c, count) : load_first((real *)row + c, count);
    vec so_far = (vec)((mask)load_first(totals + c, count) & keeps);
    store_first(totals + c, so_far + weight * term, count);
}

// If `narrow`, the rows of dy are contiguous float32.
INLINE void add_hits(bucket bucket, const hit *hits, const hit *end, bool narrow) {
    const nnc_scatter *scatter = bucket.scatter;
    int64_t columns = bucket.columns, across = scatter->columns.axis.strides[DY];
    int64_t sources = scatter->source_count, stride = scatter->row_strides[DY];
    int64_t bytes = narrow ? columns * 4 : across > 0 && across <= 8 ? columns * across : 1;
    int64_t ahead = min64(ceil_div(PREFETCH_BYTES, bytes), MAX_HITS_AHEAD);
    for (const hit *at = hits; at < end; at++) {
        if (ahead < end - at) {
            prefetch_bytes(source_of(bucket, at[ahead], sources, stride), bytes);
            __builtin_prefetch(bucket.memory->totals + row_of(at[ahead]) * columns);
        }
        char *row = source_of(bucket, *at, sources, stride);
        if (!narrow) {
            strided_tile source = {row, 0, across, scatter->dtype};
            load_tile((plain_tile){row = (char *)bucket.memory->staged, 0}, &source, 1, columns);
        }
        real *totals = bucket.memory->totals + row_of(*at) * columns;
        real weight = bucket.weights ? bucket.weights[position_of(*at)] : 1;
        mask keeps = (mask){0} - (real_bits)bucket.memory->is_hit[row_of(*at)];
        bucket.memory->is_hit[row_of(*at)] = true;
        int64_t c = 0;
        for (; c + LANES <= columns; c += LANES)
            add_terms(totals, row, c, LANES, narrow, weight, keeps);
        if (c < columns) add_terms(totals, row, c, columns - c, narrow, weight, keeps);
    }
}

// Writes the bucket to dx in runs of rows, each of which is either all hit or all zeros.
static void write_bucket(bucket bucket, int64_t rows) {
    static const real zeros[NNC_TILE_CAPACITY];
    const nnc_scatter *scatter = bucket.scatter;
    const bool *is_hit = bucket.memory->is_hit;
    int64_t columns = bucket.columns;
    for (int64_t first = 0, end; first < rows; first = end) {
        int64_t most = is_hit[first] ? rows : min64(rows, first + NNC_TILE_CAPACITY / columns);
        for (end = first + 1; end < most && is_hit[end] == is_hit[first];) end++;
        strided_tile to = {bucket.dx + first * scatter->row_strides[DX], scatter->row_strides[DX],
                           scatter->columns.axis.strides[DX], scatter->dx_dtype};
        const real *from = is_hit[first] ? bucket.memory->totals + first * columns : zeros;
        (scatter->nontemporal ? stream_tile : store_tile)(
            &to, (plain_tile){(char *)from, columns * REAL_BYTES}, end - first, columns);
    }
    if (scatter->nontemporal) finish_streaming();
}

static void bucket_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_scatter *scatter = call->arguments;
    int64_t tile = task % scatter->tiles.count, rest = task / scatter->tiles.count;
    int64_t number = rest % scatter->bucket_count, part = rest / scatter->bucket_count;
    int64_t first_row = number << scatter->bucket_shift;
    int64_t rows = min64(1 << scatter->bucket_shift, scatter->row_count - first_row);
    iterator at;
    seek(&at, &scatter->tiles, INDICES, tile);
    bucket bucket = {
        .scatter = scatter,
        .dx = call->operands[DX] + at.offset[DX] + part * scatter->part_stride +
              first_row * scatter->row_strides[DX],
        .dy = call->operands[DY] + at.offset[DY],
        .weights = (const double *)call->operands[WEIGHTS],
        .columns = piece_length(&scatter->columns, at.index[0]),
        .memory = nnc_workspace(),
    };
    // If many short rows are hit, the runs in write_bucket would be too short to pay. So all totals
    // are cleared, and every row counts as hit.
    bool is_crowded = scatter->index_count * 4 >= scatter->row_count && bucket.columns < 64;
    memset(bucket.memory->is_hit, is_crowded, rows);
    if (is_crowded) memset(bucket.memory->totals, 0, rows * bucket.columns * REAL_BYTES);

    const hit *hits = (const hit *)call->operands[HITS];
    bool narrow = scatter->dtype == NNC_FLOAT32 &&
                  (bucket.columns == 1 || scatter->columns.axis.strides[DY] == sizeof(float));
    int64_t chunks = ceil_div(scatter->index_count, scatter->chunk_length);
    for (int64_t chunk = part * scatter->chunks_per_part;
         chunk < min64((part + 1) * scatter->chunks_per_part, chunks); chunk++) {
        const int64_t *bounds = bounds_of(call, chunk) + number;
        narrow ? add_hits(bucket, hits + bounds[0], hits + bounds[1], true)
               : add_hits(bucket, hits + bounds[0], hits + bounds[1], false);
    }
    write_bucket(bucket, rows);
}

EXPORTED int VARIANT(scatter)(const nnc_scatter *scatter, char *const *operands) {
    kernel_call call = {scatter, operands};
    nnc_parallel_for(ceil_div(scatter->index_count, scatter->chunk_length), sort_task, &call);
    nnc_parallel_for(scatter->part_count * scatter->bucket_count * scatter->tiles.count,
                     bucket_task, &call);
    return NNC_OK;
}
