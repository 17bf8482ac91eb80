/* zlib unpacks gzip files, a few kilobytes at a time. */
#include <zlib.h>
#include "../harness.h"

enum { BLOCK = 16000, MOST_FILES = 16, ROUNDS_A_FILE = 200, GZIP = 16 + MAX_WBITS };

static unsigned make_file(int number, uint8_t *packed) {
    static char text[BLOCK];
    z_stream stream = {.next_in = (uint8_t *)text, .avail_in = BLOCK, .next_out = packed, .avail_out = BLOCK};
    (number % 2 ? fill_source_code : fill_prose)(text, BLOCK);
    REQUIRE(deflateInit2(&stream, 3, Z_DEFLATED, GZIP, 7, Z_DEFAULT_STRATEGY) == Z_OK);
    REQUIRE(deflate(&stream, Z_FINISH) == Z_STREAM_END && deflateEnd(&stream) == Z_OK);
    return stream.total_out;
}

void work(int rounds) {
    static uint8_t packed[MOST_FILES][BLOCK], piece[4096];
    unsigned sizes[MOST_FILES];
    int files = 0; /* a short run has few, so that making them stays a small part of it */
    for (; files < MOST_FILES && files * ROUNDS_A_FILE < rounds; files++)
        sizes[files] = make_file(files, packed[files]);
    z_stream stream = {0};
    REQUIRE(inflateInit2(&stream, GZIP) == Z_OK);
    for (int round = 0; round < rounds; round++) {
        REQUIRE(inflateReset(&stream) == Z_OK);
        stream.next_in = packed[round % files], stream.avail_in = sizes[round % files];
        for (int status = Z_OK; status != Z_STREAM_END;) {
            stream.next_out = piece, stream.avail_out = sizeof piece;
            status = inflate(&stream, Z_NO_FLUSH);
            REQUIRE(status == Z_OK || status == Z_STREAM_END);
            observe_bytes(piece, sizeof piece - stream.avail_out);
        }
    }
    inflateEnd(&stream);
}
