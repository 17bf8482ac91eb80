#include <string.h>
#include "runtime.h"

enum { SAMPLE_BYTES = 90000 }; /* more than either compressor's window */
static unsigned char sample[SAMPLE_BYTES], packed[2 * SAMPLE_BYTES], unpacked[SAMPLE_BYTES];

/* Letters, runs, noise, and copies from near and far. */
static void fill_sample(void) {
    uint32_t state = 1;
    for (int at = 0; at < SAMPLE_BYTES;) {
        state = state * 1664525 + 1013904223;
        int kind = state >> 29, length = 1 + (state >> 8) % (kind == 7 ? 300 : 20);
        int back = kind == 7 ? 1 + (state >> 4) % (at + 1) : 1 + (state >> 12) % 40;
        for (; length-- && at < SAMPLE_BYTES; at++) {
            state = state * 1664525 + 1013904223;
            sample[at] = kind > 3 && back <= at ? sample[at - back] : kind ? 'a' + (state >> 28) : state >> 24;
        }
    }
}

static void observe_bytes(const unsigned char *bytes, long count) {
    for (long at = 0; at < count; at++) observe(bytes[at]);
    print_checksum();
}

/* Also clears the result, for the next round. */
static int came_back(long count) {
    int same = count == SAMPLE_BYTES && !memcmp(sample, unpacked, SAMPLE_BYTES);
    memset(unpacked, 0, SAMPLE_BYTES);
    return same;
}
