/* All that a test program needs of a C library, over the system calls of Linux or of run.mjs. */
#include <stddef.h>
#include <stdint.h>

#if defined(__wasm__)
enum { WRITE = 1, EXIT = 2 };
#define IMPORT(name) __attribute__((import_name(#name))) name
#elif defined(__x86_64__)
enum { WRITE = 1, EXIT = 60, SETITIMER = 38 };
__asm__(".globl _start\n_start: mov %rsp, %rdi\n call run\n"
        "system_call: mov %rcx, %rax\n syscall\n ret\n");
#elif defined(__arm__)
enum { WRITE = 4, EXIT = 1, SETITIMER = 104 };
#define ENTRY(name) ".globl " #name "\n.thumb_func\n" #name ": "
#define DIVISION(name, worker) \
    ENTRY(name) "push {r4, lr}\n sub sp, #16\n add r4, sp, #8\n str r4, [sp]\n bl " #worker "\n" \
                "ldrd r2, r3, [sp, #8]\n add sp, #16\n pop {r4, pc}\n"
#define SIZES(name) ENTRY(name) ENTRY(name##4) ENTRY(name##8)
__asm__(ENTRY(_start) "mov r0, sp\n bl run\n"
        ENTRY(system_call) "push {r7, lr}\n mov r7, r3\n svc 0\n pop {r7, pc}\n"
        DIVISION(__aeabi_uldivmod, divide_unsigned) DIVISION(__aeabi_ldivmod, divide_signed)
        SIZES(__aeabi_memcpy) SIZES(__aeabi_memmove) "b memmove\n"
        SIZES(__aeabi_memclr) "movs r2, #0\n"
        SIZES(__aeabi_memset) "mov r3, r1\n mov r1, r2\n mov r2, r3\n b memset\n");
void __aeabi_unwind_cpp_pr0(void) {}
void __aeabi_unwind_cpp_pr1(void) {}
#define __ashldi3 __aeabi_llsl
#define __lshrdi3 __aeabi_llsr
#define __ashrdi3 __aeabi_lasr
#else
enum { WRITE = 64, EXIT = 93, SETITIMER = 103 };
#if defined(__aarch64__)
__asm__(".globl _start\n_start: mov x0, sp\n bl run\nsystem_call: mov x8, x3\n svc 0\n ret\n");
#else
__asm__(".globl _start\n_start: mv a0, sp\n call run\nsystem_call: mv a7, a3\n ecall\n ret\n");
#endif
#endif

#if defined(__wasm__)
long IMPORT(system_call)(long first, long second, long third, long number);
/* Clang names main by its parameters, unless the program is freestanding. */
__attribute__((weak)) int main(int count, char **words), __main_argc_argv(int count, char **words), __main_void(void);

__attribute__((export_name("start"))) void run(int count) {
    system_call(__main_void ? __main_void() : (__main_argc_argv ?: main)(count, NULL), 0, 0, EXIT);
}
#else
long system_call(long first, long second, long third, long number);
int main(int count, char **words);
extern char limit_milliseconds[]; /* the linker sets its address */

void run(long *stack) {
    enum { PROFILING_TIMER = 2 };
    long limit = (long)limit_milliseconds, timer[4] = {0, 0, limit / 1000, limit % 1000 * 1000};
    system_call(PROFILING_TIMER, (long)timer, 0, SETITIMER);
    system_call(main(stack[0], (char **)(stack + 1)), 0, 0, EXIT);
}
#endif

void *memmove(void *to, const void *from, size_t count) {
    char *out = to;
    const char *in = from;
    if (out < in)
        while (count--) *out++ = *in++;
    else
        while (count--) out[count] = in[count];
    return to;
}
void *memcpy(void *to, const void *from, size_t count) { return memmove(to, from, count); }
void *memset(void *to, int value, size_t count) {
    while (count--) ((char *)to)[count] = (char)value;
    return to;
}
int memcmp(const void *left, const void *right, size_t count) {
    for (const unsigned char *a = left, *b = right; count--; a++, b++)
        if (*a != *b) return *a - *b;
    return 0;
}
int bcmp(const void *left, const void *right, size_t count) { return memcmp(left, right, count); }
size_t strlen(const char *text) {
    size_t length = 0;
    while (text[length]) length++;
    return length;
}

void *malloc(size_t size) {
    static _Alignas(16) char heap[64 << 20];
    static size_t used;
    size = (size + 15) & ~(size_t)15;
    return size > sizeof heap - used ? NULL : heap + (used += size) - size;
}
void *calloc(size_t count, size_t size) { return malloc(count * size); } /* no byte is ever used twice */
void free(void *block) {}

#if __SIZEOF_POINTER__ == 4
/* Shifts by a constant need no library call. */
uint64_t __ashldi3(uint64_t value, int count) { while (count--) value <<= 1; return value; }
uint64_t __lshrdi3(uint64_t value, int count) { while (count--) value >>= 1; return value; }
int64_t __ashrdi3(int64_t value, int count) { while (count--) value >>= 1; return value; }

uint64_t divide_unsigned(uint64_t top, uint64_t bottom, uint64_t *rest) {
    uint64_t held = 0;
    for (int bit = 0; bit < 64; bit++) {
        int carry = held >> 63;
        held = held << 1 | top >> 63;
        top <<= 1;
        if (carry || held >= bottom) held -= bottom, top |= 1;
    }
    *rest = held;
    return top;
}
uint64_t divide_signed(int64_t top, int64_t bottom, uint64_t *rest) {
    uint64_t whole = divide_unsigned(top < 0 ? -(uint64_t)top : top, bottom < 0 ? -(uint64_t)bottom : bottom, rest);
    if (top < 0) *rest = -*rest;
    return (top < 0) != (bottom < 0) ? -whole : whole;
}
uint64_t __udivdi3(uint64_t top, uint64_t bottom) { uint64_t rest; return divide_unsigned(top, bottom, &rest); }
uint64_t __umoddi3(uint64_t top, uint64_t bottom) { uint64_t rest; divide_unsigned(top, bottom, &rest); return rest; }
uint64_t __divdi3(int64_t top, int64_t bottom) { uint64_t rest; return divide_signed(top, bottom, &rest); }
uint64_t __moddi3(int64_t top, int64_t bottom) { uint64_t rest; divide_signed(top, bottom, &rest); return rest; }
#endif

static uint64_t checksum;

void observe(uint64_t value) {
    checksum = (checksum ^ value) * 0x9e3779b97f4a7c15u + 1;
    checksum ^= checksum >> 29;
}

void print_checksum(void) {
    char line[17];
    uint64_t value = checksum;
    for (int digit = 15; digit >= 0; digit--, value >>= 4) line[digit] = "0123456789abcdef"[value & 15];
    line[16] = '\n';
    system_call(1, (long)line, sizeof line, WRITE);
}
