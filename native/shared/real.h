// The compute type. The build defines one of NNC_REAL_F32, NNC_REAL_F64, NNC_REAL_I64 and
// NNC_REAL_U64. The last is for uint64, the only integer dtype that int64 cannot hold.
#pragma once
#include <math.h>
#include <stdint.h>

#include "shared/arguments.h"

#if defined(NNC_REAL_F32)
typedef float real;
typedef int32_t real_bits;
#define REAL_NAME f32
#define REAL_DTYPE NNC_FLOAT32
#define REAL_BYTES 4
#elif defined(NNC_REAL_F64)
typedef double real;
typedef int64_t real_bits;
#define REAL_NAME f64
#define REAL_DTYPE NNC_FLOAT64
#define REAL_BYTES 8
#elif defined(NNC_REAL_U64)
typedef uint64_t real;
typedef int64_t real_bits;
#define REAL_NAME u64
#define REAL_DTYPE NNC_UINT64
#define REAL_BYTES 8
// Kernels test this macro to tell integers from floats, whether they are signed or not.
#define NNC_REAL_I64
#else
typedef int64_t real, real_bits;
#define REAL_NAME i64
#define REAL_DTYPE NNC_INT64
#define REAL_BYTES 8
#endif

#define REAL_IS_INTEGER (REAL_DTYPE == NNC_INT64 || REAL_DTYPE == NNC_UINT64)

#if defined(NNC_REAL_U64)
#define REAL_LOWEST 0
#define REAL_HIGHEST UINT64_MAX
#elif defined(NNC_REAL_I64)
#define REAL_LOWEST INT64_MIN
#define REAL_HIGHEST INT64_MAX
#else
#define REAL_LOWEST (-INFINITY)
#define REAL_HIGHEST INFINITY
#endif
