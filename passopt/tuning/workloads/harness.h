/* What every built-in workload shares: seeded input, and a checksum of its results. */
#ifndef HARNESS_H
#define HARNESS_H
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each workload defines this. Its time grows in step with `rounds`, the program's first argument.
   All its data comes from `random_word`, whose seed is the second argument, or 0. */
void work(int rounds);

/* Marks what would be a library's entry point: its caller is in another file, so it is never inlined. */
#define ENTRY __attribute__((noinline))

extern uint64_t random_state, checksum;

static inline uint32_t random_word(void) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(random_state >> 32);
}
static inline int random_below(int bound) { return (int)((uint64_t)random_word() * (uint32_t)bound >> 32); }
static inline double random_unit(void) { return random_word() / 4294967296.0; }

/* From 0 up to `bound`, with small values far more common, as words are in a text. */
static inline int random_skewed(int bound) { return random_below(1 + random_below(1 + random_below(bound))); }

static inline void observe(uint64_t value) {
    checksum = (checksum ^ value) * 0x9E3779B97F4A7C15u;
    checksum ^= checksum >> 29;
}
void observe_bytes(const void *bytes, size_t count);
static inline void observe_double(double value) {
    uint64_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    observe(bits);
}

__attribute__((noreturn)) void fail(const char *condition);
#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition))

/* Each `put` writes at `at`, with no terminator, and returns the end of what it wrote. */
char *put_word(char *at); /* of at most 11 letters; it may write to 16 bytes */
char *put_number(char *at, unsigned number);
char *put_text(char *at, const char *text);

void fill_prose(char *text, int count);
void fill_source_code(char *text, int count); /* in a language like C */
void fill_picture(uint8_t *pixels, int width, int height, int channels);

#ifdef __cplusplus
}
#endif
#endif
