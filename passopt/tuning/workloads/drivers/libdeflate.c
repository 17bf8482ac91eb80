/* libdeflate compresses prose, source code and pixels, at its fastest level and at the default one, and unpacks them. */
#include <libdeflate.h>
#include "../harness.h"

enum { PART = 48000, BLOCK = 40000 };

void work(int rounds) {
    static uint8_t input[3 * PART], packed[2 * BLOCK], back[BLOCK];
    struct libdeflate_compressor *packers[] = {libdeflate_alloc_compressor(6), libdeflate_alloc_compressor(1)};
    struct libdeflate_decompressor *unpacker = libdeflate_alloc_decompressor();
    REQUIRE(packers[0] && packers[1] && unpacker);
    fill_prose((char *)input, PART);
    fill_source_code((char *)input + PART, PART);
    fill_picture(input + 2 * PART, 100, PART / 300, 3);
    for (int round = 0; round < rounds; round++) {
        const uint8_t *block = input + round % 3 * PART + random_below(PART - BLOCK);
        size_t size = libdeflate_deflate_compress(packers[round % 2], block, BLOCK, packed, sizeof packed);
        REQUIRE(size && libdeflate_deflate_decompress(unpacker, packed, size, back, BLOCK, NULL) == LIBDEFLATE_SUCCESS);
        observe_bytes(packed, size);
        observe_bytes(back, BLOCK);
    }
    libdeflate_free_compressor(packers[0]);
    libdeflate_free_compressor(packers[1]);
    libdeflate_free_decompressor(unpacker);
}
