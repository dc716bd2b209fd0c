// Non-maximum suppression of boxes that are sorted by score. Each box is compared with a vector of
// the boxes kept so far at a time, until one suppresses it. A task takes a whole list.
#include "cpu/iterator.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#include "shared/item_arguments.h"

enum { BOXES, ORDER, INDICES, KEPT };
enum { LEFT, TOP, RIGHT, BOTTOM, SIDES };

#define EACH_SIDE UNROLLED for (int s = 0; s < SIDES; s++)

INLINE vec common_length(vec low, vec high, vec other_low, vec other_high) {
    return at_most(other_high, high) - at_least(other_low, low);
}

INLINE vec area_of(const vec *box) { return (box[RIGHT] - box[LEFT]) * (box[BOTTOM] - box[TOP]); }

INLINE bool any_iou_exceeds(const vec *a, const vec *b, double threshold) {
    vec width = common_length(a[LEFT], a[RIGHT], b[LEFT], b[RIGHT]);
    vec height = common_length(a[TOP], a[BOTTOM], b[TOP], b[BOTTOM]);
    mask meets = at_most(height, width) > 0;
    if (!any_lane(meets)) return false; // which is usual, and spares the division
    vec common = width * height;
    return any_lane(meets & (common / (area_of(a) + area_of(b) - common) > threshold));
}

// `kept` has a row of `length` for each side. Lanes past its end load as empty boxes.
INLINE bool is_suppressed(const real *box, const real *kept, int64_t count, int64_t length,
                          double threshold) {
    vec own[SIDES], others[SIDES];
    EACH_SIDE own[s] = splat(box[s]);
    for (int64_t i = 0; i < count; i += LANES) {
        EACH_SIDE others[s] = load_first(kept + s * length + i, min64(LANES, count - i));
        if (any_iou_exceeds(others, own, threshold)) return true;
    }
    return false;
}

static void suppress_list(const void *job, int64_t list) {
    const kernel_call *call = job;
    const nnc_suppression *rule = call->arguments;
    int64_t length = rule->length, first = list * length, count = 0;
    const real *box = (real *)call->operands[BOXES] + first * SIDES;
    const int64_t *order = (int64_t *)call->operands[ORDER] + first;
    int64_t *indices = (int64_t *)call->operands[INDICES] + first;
    real *kept = (real *)call->operands[KEPT] + first * SIDES;
    for (int64_t i = 0; i < length; i++, box += SIDES) {
        if (is_suppressed(box, kept, count, length, rule->threshold)) continue;
        EACH_SIDE kept[s * length + count] = box[s];
        indices[count++] = order[i];
    }
}

EXPORTED int VARIANT(suppress)(const nnc_suppression *rule, char *const *operands) {
    nnc_parallel_for(rule->items.count, suppress_list, &(kernel_call){rule, operands});
    return NNC_OK;
}
