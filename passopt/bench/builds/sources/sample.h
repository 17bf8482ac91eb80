/* Input for the drivers, and the checksum that they print. */
#include <stddef.h>

static inline unsigned checksum(const void *bytes, size_t length) {
    unsigned sum = 0;
    for (size_t at = 0; at < length; at++) sum = sum * 31 + ((const unsigned char *)bytes)[at];
    return sum;
}

/* Letters with repeats, so that they compress. */
static inline void fill(unsigned char *text, size_t length) {
    unsigned state = 1;
    for (size_t at = 0; at < length; at++) {
        state = state * 1103515245 + 12345;
        text[at] = at > 40 && at % 32 < 20 ? text[at - 23 - at / 32 % 17] : 'a' + (state >> 16) % 23;
    }
}
