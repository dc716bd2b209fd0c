#include "runtime/control.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { CURRENT_DEVICE = -1 };

static int read_number(const nnc_control *control, const char *operand, int64_t *number) {
    union {
        int64_t whole;
        uint8_t flag;
    } found = {0};
    size_t bytes = control->reads_bool ? sizeof found.flag : sizeof found.whole;
    int status = NNC_OK;
    if (control->copy)
        status =
            control->copy(CURRENT_DEVICE, (uintptr_t)&found, (uintptr_t)operand, (int64_t)bytes);
    else
        memcpy(&found, operand, bytes);
    *number = control->reads_bool ? found.flag != 0 : found.whole;
    return status;
}

static int choose_branch(const nnc_control *control, const char *operand, int64_t *label) {
    int64_t index;
    int status = read_number(control, operand, &index);
    if (status != NNC_OK) return status;
    if (index < control->count && (index >= 0 || control->takes_negative)) {
        *label = control->label + (index < 0 ? -1 : index);
        return NNC_OK;
    }
    nnc_fault *fault = nnc_last_fault();
    if (index < 0)
        snprintf(fault->message, sizeof fault->message,
                 "the index is %" PRId64 ", but the operands cannot stand in for the results",
                 index);
    else
        snprintf(fault->message, sizeof fault->message,
                 "the index must be less than %" PRId64 ", the number of branches, found %" PRId64,
                 control->count, index);
    return NNC_BAD_INDEX;
}

static int start_loop(const nnc_control *control, const char *operand, uintptr_t *counter) {
    int64_t rounds = control->count;
    int status = operand ? read_number(control, operand, &rounds) : NNC_OK;
    counter[0] = 0;
    counter[1] = (uintptr_t)(rounds < 0 ? 0 : rounds < control->count ? rounds : control->count);
    return status;
}

int nnc_take_control(const nnc_control *control, const char *operand, uintptr_t *registers,
                     int64_t *label) {
    uintptr_t *counter = registers + control->counter;
    switch (control->action) {
    case NNC_SWITCH: return choose_branch(control, operand, label);
    case NNC_START: return start_loop(control, operand, counter);
    case NNC_CHECK:
        if (counter[0] >= counter[1]) *label = control->label;
        break;
    case NNC_SEEK: {
        uintptr_t row = control->is_reversed ? counter[1] - 1 - counter[0] : counter[0];
        registers[control->row] = (uintptr_t)operand + row * (uintptr_t)control->row_bytes;
        break;
    }
    case NNC_REPEAT:
        counter[0]++;
        *label = control->label;
        break;
    case NNC_JUMP: *label = control->label; break;
    }
    return NNC_OK;
}
