// The time loop of an LSTM, a GRU or a plain RNN, and backpropagation through it.
//
// The input's projection is one GEMM before the loop. What remains for each step is the product of
// the last h with w_hh, and the cell's element-wise arithmetic. Both are done for one panel of
// hidden units at a time, so the gates are still in the L1 cache when they are activated.
//
// The GEMM microkernel takes a pointer for each row. So it reads the last h straight from y, each
// sequence can be at a time of its own, and one that has ended is simply left out.
//
// Directions and sequences are independent, so a thread can take some through all their steps. If
// there are too few of them, or w_hh is too large for one core's cache, threads share the panels
// instead, and meet after every step. Each sum is taken whole by one microkernel in either case, so
// the number of threads changes no bit.
#include "cpu/arithmetic.h"
#include "cpu/microkernel.h"
#include "cpu/ranges.h"
#include "cpu/recurrence_arguments.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

#define EXPORT_FORMULA(...)
#include "shared/formulas.h"

enum { Y, SAVED, H, C, LENGTHS, W_HH, B_HH = W_HH + 2, DGATES = B_HH };
// The sequences that pass over a panel together.
enum { BLOCK_ROWS = 8 * TILE_ROWS };
// Below this many multiplications, a task costs less than handing it to another core.
enum { MIN_TASK_WORK = 1 << 17 };
// Reading a weight from the L2 cache takes as long as multiplying it with this many rows.
enum { ROWS_PER_READ = 3 };

// One step of one sequence.
typedef struct {
    char *y, *saved, *dgates, *h, *c;
    const char *factor; // the row that is multiplied with w_hh
} cell_row;

typedef struct partition partition;
typedef void step_function(const partition *work, int64_t direction, range sequences, range panels,
                           int64_t step);

struct partition {
    const nnc_recurrence *layer;
    char *const *operands;
    step_function *take_step;
    int64_t step_count, panel_count;
    int64_t blocks; // for each direction, of either the sequences or the panels
    // If threads share the panels: the current step, and the first direction that is being run.
    int64_t step, direction;
    bool streams; // set if a task's weights do not fit its core's cache
};

INLINE int64_t length_of(const partition *work, int64_t sequence) {
    const int64_t *lengths = (const int64_t *)work->operands[LENGTHS];
    return lengths ? lengths[sequence] : work->layer->steps;
}

INLINE int64_t time_of(const partition *work, int64_t direction, int64_t sequence, int64_t step) {
    return work->layer->reverses[direction] ? length_of(work, sequence) - 1 - step : step;
}

INLINE char *place_in(char *start, nnc_sequence_strides strides, int64_t direction, int64_t time,
                      int64_t sequence) {
    return (char *)((uintptr_t)start + direction * strides.direction + time * strides.time +
                    sequence * strides.batch);
}

INLINE cell_row row_at(const partition *work, int64_t direction, int64_t sequence, int64_t time) {
    const nnc_recurrence *layer = work->layer;
    nnc_sequence_strides states = {layer->batch * layer->hidden * REAL_BYTES, 0,
                                   layer->hidden * REAL_BYTES};
    return (cell_row){
        .y = place_in(work->operands[Y], layer->y, direction, time, sequence),
        .saved = place_in(work->operands[SAVED], layer->saved, direction, time, sequence),
        .dgates = place_in(work->operands[DGATES], layer->dgates, direction, time, sequence),
        .h = place_in(work->operands[H], states, direction, 0, sequence),
        .c = place_in(work->operands[C], states, direction, 0, sequence),
    };
}

INLINE cell_row row_of_step(const partition *work, int64_t direction, int64_t sequence,
                            int64_t step) {
    return row_at(work, direction, sequence, time_of(work, direction, sequence, step));
}

// A saved row is made of parts of `hidden` elements: the gates, one more for a gated cell, and h.
INLINE int64_t part_of_old_h(const nnc_recurrence *layer) {
    return layer->gate_count + (layer->gate_count > 1);
}

// One direction's w_hh, of which a task takes some panels in turn. Each gate has a square matrix,
// which is packed on its own.
typedef struct {
    const char *w_hh;
    range panels;
    int64_t step;
} panel_walk;

// Odd steps take the panels backwards. If w_hh is a little too large for the cache, a step thus
// starts with the part that is still there, instead of the part that has just been evicted.
INLINE range units_of_turn(const nnc_recurrence *layer, panel_walk walk, int64_t turn) {
    int64_t panel = walk.step % 2 ? end_of(walk.panels) - 1 - turn : walk.panels.first + turn;
    return piece_of(layer->hidden, PANEL_COLUMNS, panel);
}

INLINE const char *packed_panel(const nnc_recurrence *layer, panel_walk walk, int64_t turn,
                                int64_t gate) {
    int64_t first_byte = units_of_turn(layer, walk, turn).first * REAL_BYTES;
    return walk.w_hh + (gate * packed_row_bytes(layer->hidden) + first_byte) * layer->hidden;
}

// Multiplies rows with one gate's panel. `rows` needs TILE_ROWS spare entries at its end. If the
// weights do not stay in the cache, each tile of rows prefetches its share of the next panel.
static void multiply_panel(const partition *work, panel_walk walk, int64_t turn, int64_t gate,
                           row_pointers *rows, int64_t count, bool accumulates) {
    static const uint64_t no_lines[1] = {(uintptr_t)no_lines};
    const nnc_recurrence *layer = work->layer;
    for (int64_t r = 0; r < TILE_ROWS; r++) rows[count + r] = rows[count - 1];
    range units = units_of_turn(layer, walk, turn);
    int64_t tiles = ceil_div(count, TILE_ROWS), next = turn * layer->gate_count + gate + 1;
    bool prefetches = work->streams && tiles > 1 && next < walk.panels.count * layer->gate_count;
    depth_run depth = {.length = layer->hidden};
    register_tile tile = {
        .first_column = units.first,
        .column_count = units.count,
        .runs = &depth,
        .runs_end = &depth + 1,
        .a_step = REAL_BYTES,
        .b_step = packed_row_bytes(units.count),
        .b = packed_panel(layer, walk, turn, gate),
        .b_dtype = REAL_DTYPE,
        .prefetches = {.lines = no_lines},
        .ahead_step = ceil_div(PANEL_BYTES, tiles),
        .accumulates = accumulates,
    };
    if (prefetches)
        tile.ahead = (uintptr_t)packed_panel(layer, walk, next / layer->gate_count,
                                             next % layer->gate_count);
    for (int64_t index = 0; index < tiles; index++, tile.ahead += tile.ahead_step * depth.length) {
        range own = split_evenly((range){0, count}, tiles, index);
        tile.rows = rows + own.first, tile.row_count = own.count;
        choose_microkernel(prefetches ? NNC_FEW_ROWS : NNC_OUTER, own.count, units.count)(&tile);
    }
}

// A GRU's reset gate scales the candidate's product with w_hh, which therefore has part 3 to
// itself.
INLINE int64_t part_of_product(const nnc_recurrence *layer, int64_t gate) {
    return gate + (layer->cell == NNC_GRU && gate == 2);
}

// Up to one vector of hidden units, and access to them in any part of a row.
typedef struct {
    int64_t offset, count, part_bytes;
} unit_vector;

INLINE unit_vector vector_at(const nnc_recurrence *layer, int64_t unit) {
    return (unit_vector){unit * REAL_BYTES, min64(LANES, layer->hidden - unit),
                         layer->hidden * REAL_BYTES};
}

INLINE vec get(unit_vector units, const char *row, int64_t part) {
    return load_first(row + part * units.part_bytes + units.offset, units.count);
}

INLINE void put(unit_vector units, char *row, int64_t part, vec value) {
    store_first(row + part * units.part_bytes + units.offset, value, units.count);
}

INLINE vec lstm_step(const nnc_recurrence *layer, const cell_row *row, unit_vector at) {
    const int64_t *places = layer->gate_places;
    vec c = get(at, row->c, 0), results[2];
    formula_lstm_cell(results, get(at, row->saved, places[0]), get(at, row->saved, places[1]),
                      get(at, row->saved, places[2]), get(at, row->saved, places[3]), c);
    if (layer->saves) put(at, row->saved, 4, c);
    put(at, row->c, 0, results[1]);
    return results[0];
}

INLINE vec gru_step(const nnc_recurrence *layer, const cell_row *row, unit_vector at,
                    const char *b_hh) {
    const int64_t *places = layer->gate_places;
    vec r = get(at, row->saved, places[0]) + get(at, b_hh, places[0]);
    vec z = get(at, row->saved, places[1]) + get(at, b_hh, places[1]);
    vec recurrent = get(at, row->saved, 3) + get(at, b_hh, 2);
    vec n = multiply_add(formula_sigmoid(r), recurrent, get(at, row->saved, 2));
    if (layer->saves) {
        put(at, row->saved, places[0], r), put(at, row->saved, places[1], z);
        put(at, row->saved, 2, n), put(at, row->saved, 3, recurrent);
    }
    return formula_blend(hyperbolic_tangent(n), get(at, row->factor, 0), formula_sigmoid(z));
}

static void activate_row(const nnc_recurrence *layer, cell_row row, range units, const char *b_hh) {
    for (int64_t unit = units.first; unit < end_of(units); unit += LANES) {
        unit_vector at = vector_at(layer, unit);
        vec h = layer->cell == NNC_LSTM       ? lstm_step(layer, &row, at)
                : layer->cell == NNC_GRU      ? gru_step(layer, &row, at, b_hh)
                : layer->cell == NNC_RNN_TANH ? hyperbolic_tangent(get(at, row.saved, 0))
                                              : formula_relu(get(at, row.saved, 0));
        if (layer->saves) put(at, row.saved, part_of_old_h(layer), get(at, row.factor, 0));
        put(at, row.y, 0, h);
    }
}

static void forward_step(const partition *work, int64_t direction, range sequences, range panels,
                         int64_t step) {
    const nnc_recurrence *layer = work->layer;
    cell_row cells[BLOCK_ROWS];
    int64_t count = 0;
    for (int64_t sequence = sequences.first; sequence < end_of(sequences); sequence++) {
        if (step >= length_of(work, sequence)) continue;
        cell_row row = row_of_step(work, direction, sequence, step);
        row.factor = step ? row_of_step(work, direction, sequence, step - 1).y : row.h;
        cells[count++] = row;
    }
    row_pointers rows[BLOCK_ROWS + TILE_ROWS];
    panel_walk walk = {work->operands[W_HH + direction], panels, step};
    for (int64_t turn = 0; count && turn < panels.count; turn++) {
        for (int64_t gate = 0; gate < layer->gate_count; gate++) {
            int64_t part = part_of_product(layer, gate), offset = part * layer->hidden * REAL_BYTES;
            for (int64_t r = 0; r < count; r++)
                rows[r] = (row_pointers){.c = cells[r].saved + offset, .a = cells[r].factor};
            multiply_panel(work, walk, turn, gate, rows, count, part == gate);
        }
        range units = units_of_turn(layer, walk, turn);
        for (int64_t r = 0; r < count; r++)
            activate_row(layer, cells[r], units, work->operands[B_HH + direction]);
    }
}

INLINE void lstm_gradient(const nnc_recurrence *layer, const cell_row *row, unit_vector at,
                          vec dh) {
    const int64_t *places = layer->gate_places;
    vec results[5];
    formula_lstm_cell_gradient(results, get(at, row->saved, places[0]),
                               get(at, row->saved, places[1]), get(at, row->saved, places[2]),
                               get(at, row->saved, places[3]), get(at, row->saved, 4), dh,
                               get(at, row->c, 0));
    for (int gate = 0; gate < 4; gate++) put(at, row->dgates, places[gate], results[gate]);
    put(at, row->c, 0, results[4]);
}

// Returns the part of the old h's gradient that does not pass through w_hh.
INLINE vec gru_gradient(const nnc_recurrence *layer, const cell_row *row, unit_vector at, vec dh) {
    const int64_t *places = layer->gate_places;
    vec r = formula_sigmoid(get(at, row->saved, places[0]));
    vec z = formula_sigmoid(get(at, row->saved, places[1]));
    vec n = hyperbolic_tangent(get(at, row->saved, 2));
    vec dn = formula_tanh_gradient(dh * (1 - z), n);
    put(at, row->dgates, places[0], formula_sigmoid_gradient(dn * get(at, row->saved, 3), r));
    put(at, row->dgates, places[1], formula_sigmoid_gradient(dh * (get(at, row->saved, 4) - n), z));
    put(at, row->dgates, 2, dn), put(at, row->dgates, 3, dn * r);
    return dh * z;
}

static void differentiate_row(const nnc_recurrence *layer, cell_row row, range units) {
    for (int64_t unit = units.first; unit < end_of(units); unit += LANES) {
        unit_vector at = vector_at(layer, unit);
        vec dh = get(at, row.h, 0) + get(at, row.y, 0), direct = splat(0);
        if (layer->cell == NNC_LSTM)
            lstm_gradient(layer, &row, at, dh);
        else if (layer->cell == NNC_GRU)
            direct = gru_gradient(layer, &row, at, dh);
        else if (layer->cell == NNC_RNN_TANH)
            put(at, row.dgates, 0,
                formula_tanh_gradient(dh, hyperbolic_tangent(get(at, row.saved, 0))));
        else
            put(at, row.dgates, 0, formula_relu_gradient(dh, get(at, row.saved, 0)));
        put(at, row.h, 0, direct);
    }
}

// A step's product with w_hh needs the gradients of all its gates, so it is left to the start of
// the step before it. An extra step before the first thus completes the gradient of h0.
static void backward_step(const partition *work, int64_t direction, range sequences, range panels,
                          int64_t steps_taken) {
    const nnc_recurrence *layer = work->layer;
    cell_row cells[BLOCK_ROWS], later[BLOCK_ROWS];
    int64_t count = 0, later_count = 0, step = layer->steps - 1 - steps_taken;
    for (int64_t sequence = sequences.first; sequence < end_of(sequences); sequence++) {
        if (step + 1 < length_of(work, sequence))
            later[later_count++] = row_of_step(work, direction, sequence, step + 1);
        if (0 <= step && step < length_of(work, sequence))
            cells[count++] = row_of_step(work, direction, sequence, step);
    }
    row_pointers rows[BLOCK_ROWS + TILE_ROWS];
    panel_walk walk = {work->operands[W_HH + direction], panels, steps_taken};
    for (int64_t turn = 0; turn < panels.count; turn++) {
        for (int64_t gate = 0; later_count && gate < layer->gate_count; gate++) {
            int64_t offset = part_of_product(layer, gate) * layer->hidden * REAL_BYTES;
            for (int64_t r = 0; r < later_count; r++)
                rows[r] = (row_pointers){.c = later[r].h, .a = later[r].dgates + offset};
            multiply_panel(work, walk, turn, gate, rows, later_count, true);
        }
        range units = units_of_turn(layer, walk, turn);
        for (int64_t r = 0; r < count; r++) differentiate_row(layer, cells[r], units);
    }
}

static void step_in_blocks(const partition *work, int64_t direction, range sequences, range panels,
                           int64_t step) {
    int64_t blocks = ceil_div(sequences.count, BLOCK_ROWS);
    for (int64_t block = 0; block < blocks; block++)
        work->take_step(work, direction, split_evenly(sequences, blocks, block), panels, step);
}

static void sequences_task(const void *job, int64_t task) {
    const partition *work = job;
    range own = split_evenly((range){0, work->layer->batch}, work->blocks, task % work->blocks);
    for (int64_t step = 0; step < work->step_count; step++)
        step_in_blocks(work, task / work->blocks, own, (range){0, work->panel_count}, step);
}

static void panels_task(const void *job, int64_t task) {
    const partition *work = job;
    range own = split_evenly((range){0, work->panel_count}, work->blocks, task % work->blocks);
    // Counted from the end, so that the last panel, which may be narrow, is in a longer block.
    own.first = work->panel_count - end_of(own);
    step_in_blocks(work, work->direction + task / work->blocks, (range){0, work->layer->batch}, own,
                   work->step);
}

static void run_steps(partition *work) {
    const nnc_recurrence *layer = work->layer;
    work->panel_count = ceil_div(layer->hidden, PANEL_COLUMNS);
    int64_t weights = layer->gate_count * layer->hidden * layer->hidden;
    int64_t step_work = weights * (layer->batch + ROWS_PER_READ);
    int64_t most_blocks = min64(work->panel_count, step_work / MIN_TASK_WORK);
    // A few sequences are bound by reading the weights. That slows well before the cache is full,
    // since pages fall unevenly on its sets, so all threads then share one direction at a time.
    bool is_bound_by_reads = layer->batch <= ROWS_PER_READ && most_blocks >= nnc_thread_count();
    bool fits_cache = weights * REAL_BYTES <= layer->cache_bytes * (is_bound_by_reads ? 2 : 3) / 3;
    int64_t at_once = is_bound_by_reads && !fits_cache ? 1 : layer->directions;
    int64_t threads = ceil_div(nnc_thread_count(), at_once);
    int64_t by_sequences = min64(threads, ceil_div(layer->batch, ROWS_PER_READ + 1));
    int64_t by_panels = min64(threads, most_blocks);
    if (by_panels > (fits_cache ? by_sequences : 1)) {
        work->blocks = by_panels;
        work->streams = weights * REAL_BYTES > by_panels * layer->cache_bytes;
        for (; work->direction < layer->directions; work->direction += at_once)
            for (work->step = 0; work->step < work->step_count; work->step++)
                nnc_parallel_for(at_once * work->blocks, panels_task, work);
    } else {
        work->blocks = by_sequences;
        work->streams = weights * REAL_BYTES > layer->cache_bytes;
        nnc_parallel_for(layer->directions * work->blocks, sequences_task, work);
    }
}

// Keeps a sequence's last h, and writes zeros past its end.
static void finish_forward(const void *job, int64_t task) {
    const partition *work = job;
    const nnc_recurrence *layer = work->layer;
    int64_t direction = task / layer->batch, sequence = task % layer->batch;
    int64_t length = length_of(work, sequence), bytes = layer->hidden * REAL_BYTES;
    if (length) {
        cell_row last = row_of_step(work, direction, sequence, length - 1);
        memcpy(last.h, last.y, bytes);
    }
    for (int64_t time = length; time < layer->steps; time++) {
        cell_row row = row_at(work, direction, sequence, time);
        memset(row.y, 0, bytes);
        if (layer->saves) memset(row.saved, 0, (part_of_old_h(layer) + 1) * bytes);
    }
}

static void clear_padding_gradients(const void *job, int64_t task) {
    const partition *work = job;
    const nnc_recurrence *layer = work->layer;
    int64_t direction = task / layer->batch, sequence = task % layer->batch;
    int64_t parts = layer->gate_count + (layer->cell == NNC_GRU);
    for (int64_t time = length_of(work, sequence); time < layer->steps; time++)
        memset(row_at(work, direction, sequence, time).dgates, 0,
               parts * layer->hidden * REAL_BYTES);
}

EXPORTED int VARIANT(recurrence)(const nnc_recurrence *layer, char *const *operands) {
    partition work = {layer, operands, forward_step, .step_count = layer->steps};
    run_steps(&work);
    nnc_parallel_for(layer->directions * layer->batch, finish_forward, &work);
    return NNC_OK;
}

EXPORTED int VARIANT(recurrence_gradient)(const nnc_recurrence *layer, char *const *operands) {
    partition work = {layer, operands, backward_step, .step_count = layer->steps + 1};
    run_steps(&work);
    if (operands[LENGTHS])
        nnc_parallel_for(layer->directions * layer->batch, clear_padding_gradients, &work);
    return NNC_OK;
}
