/* LZ4 packs blocks of prose, source code and pixels, and unpacks them. */
#include <lz4.h>
#include <string.h>
#include "../harness.h"

enum { PART = 30000, BLOCK = 26000 };

void work(int rounds) {
    static char input[3 * PART], packed[2 * BLOCK], back[BLOCK];
    fill_prose(input, PART);
    fill_source_code(input + PART, PART);
    fill_picture((uint8_t *)input + 2 * PART, 100, PART / 300, 3);
    for (int round = 0; round < rounds; round++) {
        const char *block = input + round % 3 * PART + random_below(PART - BLOCK);
        int size = LZ4_compress_default(block, packed, BLOCK, sizeof packed);
        REQUIRE(size > 0 && LZ4_decompress_safe(packed, back, size, BLOCK) == BLOCK && !memcmp(block, back, BLOCK));
        observe_bytes(packed, size);
    }
}
