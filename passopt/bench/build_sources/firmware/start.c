/* Start-up code for a Cortex-M4, and the few C library functions that littlefs calls. */
#include <stddef.h>

extern char bss_start[], bss_end[], stack_top[];
int main(void);

void *memcpy(void *to, const void *from, size_t n) {
    for (size_t i = 0; i < n; i++) ((char *)to)[i] = ((const char *)from)[i];
    return to;
}

void *memset(void *to, int byte, size_t n) {
    while (n--) ((char *)to)[n] = (char)byte;
    return to;
}

int memcmp(const void *left, const void *right, size_t n) {
    for (const unsigned char *a = left, *b = right; n--; a++, b++)
        if (*a != *b) return *a - *b;
    return 0;
}

size_t strlen(const char *text) {
    size_t n = 0;
    while (text[n]) n++;
    return n;
}

char *strcpy(char *to, const char *from) { return memcpy(to, from, strlen(from) + 1); }

char *strchr(const char *text, int wanted) {
    for (; *text != (char)wanted; text++)
        if (!*text) return NULL;
    return (char *)text;
}

size_t strspn(const char *text, const char *set) {
    size_t n = 0;
    while (text[n] && strchr(set, text[n])) n++;
    return n;
}

size_t strcspn(const char *text, const char *set) {
    size_t n = 0;
    while (!strchr(set, text[n])) n++;
    return n;
}

#define WITH_ALIGNED_FORMS(name, parameters, body)          \
    void name parameters { body; }                          \
    void name##4 parameters __attribute__((alias(#name)));  \
    void name##8 parameters __attribute__((alias(#name)));

WITH_ALIGNED_FORMS(__aeabi_memcpy, (void *to, const void *from, size_t n), memcpy(to, from, n))
WITH_ALIGNED_FORMS(__aeabi_memset, (void *to, size_t n, int byte), memset(to, byte, n))
WITH_ALIGNED_FORMS(__aeabi_memclr, (void *to, size_t n), memset(to, 0, n))

void reset(void) {
    memset(bss_start, 0, bss_end - bss_start);
    register int status __asm__("r0") = main();
    /* qemu-arm takes this as Linux's exit, which is how the round trip reports. */
    __asm__ volatile("movs r7, #1\n svc #0" : : "r"(status));
    for (;;) {}
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, (void *)reset};
