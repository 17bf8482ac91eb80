/* zlib compresses prose, source code and pixels, at a fast level and at the default one. */
#include <zlib.h>
#include "../harness.h"

enum { PART = 24000, BLOCK = 20000 };

void work(int rounds) {
    static uint8_t input[3 * PART], packed[2 * BLOCK];
    z_stream streams[2] = {{0}};
    fill_prose((char *)input, PART);
    fill_source_code((char *)input + PART, PART);
    fill_picture(input + 2 * PART, 100, PART / 300, 3);
    REQUIRE(deflateInit(&streams[0], 6) == Z_OK && deflateInit(&streams[1], 2) == Z_OK);
    for (int round = 0; round < rounds; round++) {
        z_stream *stream = &streams[round % 4 == 3];
        REQUIRE(deflateReset(stream) == Z_OK);
        stream->next_in = input + round % 3 * PART + random_below(PART - BLOCK), stream->avail_in = BLOCK;
        stream->next_out = packed, stream->avail_out = sizeof packed;
        REQUIRE(deflate(stream, Z_FINISH) == Z_STREAM_END);
        observe_bytes(packed, stream->total_out);
    }
    deflateEnd(&streams[0]);
    deflateEnd(&streams[1]);
}
