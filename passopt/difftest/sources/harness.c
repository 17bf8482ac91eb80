/* The runtime of lever programs, which also measures what they do to the stack. */
#include "harness.h"
#include "runtime.c"

enum { PAINT = 0x6b3d19a7, KEY = 0x4e5f2c, PAINTED_WORDS = 24 << 10, OWN_FRAME_WORDS = 8 };
static volatile u32 *painted;

void note(u32 value) { observe(value); }

void note_float(float value) {
    union { float value; u32 bits; } both = {value};
    observe((both.bits & 0x7fffffff) > 0x7f800000 ? 1 : both.bits); /* a NaN's bits are not specified */
}

void note_bytes(const void *bytes, u32 count) {
    for (u32 at = 0; at < count; at++) observe(((const u8 *)bytes)[at]);
}

void fill(void *bytes, u32 count, u32 seed) {
    for (u32 at = 0; at < count; at++) ((u8 *)bytes)[at] = (seed = seed * 1664525 + 1013904223) >> 24;
}

/* It writes to a frame of its own, so that a larger buffer above that counts in full. */
void fill_eight(void *bytes, u32 seed) {
    volatile u32 held = seed;
    fill(bytes, 8, held);
}

void fill_key(void *words, u32 bytes) {
    for (u32 at = 0; at < bytes / 4; at++) ((u32 *)words)[at] = KEY << 8 | at;
}

void begin_check(void) {
    checksum = 0;
    volatile u32 *bottom = painted = (u32 *)__builtin_frame_address(0) - OWN_FRAME_WORDS - PAINTED_WORDS;
    for (int at = 0; at < PAINTED_WORDS; at++) bottom[at] = PAINT;
}

__attribute__((noinline)) static void report(const char *name, u32 stack_bytes, u32 key_words) {
    char line[18];
    for (int at = 0; at < 8; at++) {
        line[at] = "0123456789abcdef"[stack_bytes >> (28 - 4 * at) & 15];
        line[at + 9] = "0123456789abcdef"[key_words >> (28 - 4 * at) & 15];
    }
    line[8] = ' ', line[17] = '\n';
    system_call(1, (long)name, strlen(name), WRITE);
    system_call(1, (long)"\t", 1, WRITE);
    print_checksum();
    system_call(2, (long)line, sizeof line, WRITE);
}

void end_check(const char *name) {
    u32 unused = 0, key_words = 0;
    while (unused < PAINTED_WORDS && painted[unused] == PAINT) unused++;
    for (u32 at = unused; at < PAINTED_WORDS; at++) key_words += painted[at] >> 8 == KEY;
    report(name, 4 * (PAINTED_WORDS - unused), key_words);
}

#if defined(__wasm__)
void IMPORT(secret_begins)(void);
void IMPORT(secret_ends)(void);
void IMPORT(all_secrets_tried)(void);
int IMPORT(branch_on)(int condition); /* a traced module calls it before each branch */
__attribute__((export_name("keep_the_import"))) int keep_the_import(void) { return branch_on(0); }
#else
/* The reader of a trace knows these by name. */
__attribute__((noinline)) void secret_begins(void) { __asm__ volatile(""); }
__attribute__((noinline)) void secret_ends(void) { __asm__ volatile(""); }
__attribute__((noinline)) void all_secrets_tried(void) { __asm__ volatile(""); }
#endif

__attribute__((optnone, noinline)) void try_secrets(entry *function) {
    static const u32 secrets[] = {0, 0xffffffff, 1, 0x80000000, 0x3c96e1a5, 0xc3691e5a, 0x2468ace0};
    for (u32 at = 0; at < sizeof secrets / sizeof *secrets; at++) {
        secret_begins();
        function(secrets[at], 0x2468ace0);
        secret_ends();
    }
    all_secrets_tried();
}

#if defined(__arm__) /* for code that was compiled for Cortex-M0 */
u32 __aeabi_uidiv(u32 top, u32 bottom) { return top / bottom; }
int __aeabi_idiv(int top, int bottom) { return top / bottom; }
u64 __aeabi_uidivmod(u32 top, u32 bottom) { return (u64)(top % bottom) << 32 | top / bottom; }
u64 __aeabi_idivmod(int top, int bottom) { return (u64)(top % bottom) << 32 | (u32)(top / bottom); }
u64 __aeabi_lmul(u64 left, u64 right) { return left * right; }
#endif
