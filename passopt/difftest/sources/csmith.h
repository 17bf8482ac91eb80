/* Stands in for Csmith's own header. It needs no C library, and leaves the checksum's code out of every program. */
#include <limits.h>
#include "runtime.h"

#define STATIC static
#define UNDEFINED(value) (value)
#define LOG_INDEX
#define LOG_EXEC
#define FUNC_NAME(name) (safe_##name)
#include <float.h>
float fabsf(float), ldexpf(float, int);
double fabs(double), ldexp(double, int);
#include <safe_math.h>

#define printf(...) 0
#define strcmp(left, right) 1
#define crc32_context 0
#define crc32_gentab()
#define platform_main_begin()
#define platform_main_end(checksum, verbose) print_checksum()
#define transparent_crc(value, name, verbose) observe(value)
