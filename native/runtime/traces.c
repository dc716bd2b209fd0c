// Registers are doubles, since cost models mix integers and floats. Integers are exact in those up
// to 2^53, and a replay fails beyond that.
#include "runtime/traces.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool is_exact(double number) { return fabs(number) < 0x1p53; }

static double floor_quotient(double a, double b) {
    if (b == 0) return NAN;
    int64_t dividend = (int64_t)a, divisor = (int64_t)b;
    bool rounds_up = dividend % divisor != 0 && (dividend < 0) != (divisor < 0);
    return (double)(dividend / divisor - rounds_up);
}

static double remainder_of(double a, double b) {
    double rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static double compute(nnc_opcode opcode, double a, double b) {
    switch (opcode) {
    case NNC_PLUS: return a + b;
    case NNC_MINUS: return a - b;
    case NNC_TIMES: return a * b;
    case NNC_QUOTIENT: return a / b;
    case NNC_FLOOR_QUOTIENT: return floor_quotient(a, b);
    case NNC_REMAINDER: return remainder_of(a, b);
    case NNC_SMALLER: return b < a ? b : a;
    case NNC_LARGER: return b > a ? b : a;
    default: return floor(a);
    }
}

static bool holds(nnc_opcode guard, double a, double b) {
    switch (guard) {
    case NNC_BELOW: return a < b;
    case NNC_NOT_BELOW: return !(a < b);
    case NNC_EQUAL: return a == b;
    default: return a != b;
    }
}

static void store(const nnc_instruction *instruction, const double *registers, char *result) {
    char *place = result + instruction->target;
    if (instruction->opcode == NNC_STORE_POINTER) {
        const char *pointer = result + instruction->a;
        memcpy(place, &pointer, sizeof pointer);
    } else if (instruction->opcode == NNC_STORE_DOUBLE) {
        memcpy(place, registers + instruction->a, sizeof(double));
    } else {
        int64_t integer = (int64_t)registers[instruction->a];
        memcpy(place, &integer, (size_t)instruction->b); // the low bytes come first
    }
}

static bool execute(const nnc_instruction *instruction, double *registers, char *result) {
    if (instruction->opcode >= NNC_STORE_INTEGER) {
        store(instruction, registers, result);
        return true;
    }
    double a = registers[instruction->a], b = registers[instruction->b];
    if (instruction->opcode >= NNC_BELOW) return holds(instruction->opcode, a, b);
    double number = compute(instruction->opcode, a, b);
    registers[instruction->target] = instruction->is_integer && number == 0 ? 0 : number;
    return is_exact(number);
}

bool nnc_replay(const nnc_trace *trace, const double *inputs, char *result) {
    double *registers = malloc((size_t)trace->register_count * sizeof(double));
    if (!registers) return false;
    memcpy(registers, trace->registers, (size_t)trace->register_count * sizeof(double));
    memcpy(result, trace->result, (size_t)trace->result_bytes);
    bool fits = true;
    for (int64_t i = 0; fits && i < trace->input_count; i++)
        fits = is_exact(registers[i] = inputs[i]);
    for (int64_t i = 0; fits && i < trace->instruction_count; i++)
        fits = execute(trace->instructions + i, registers, result);
    free(registers);
    return fits;
}
