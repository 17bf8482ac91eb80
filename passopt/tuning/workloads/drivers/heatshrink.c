/* heatshrink compresses prose and expands it again, a buffer at a time. */
#include <heatshrink_decoder.h>
#include <heatshrink_encoder.h>
#include <string.h>
#include "../harness.h"

enum { BYTES = 16000, WINDOW_BITS = 9, LOOKAHEAD_BITS = 4 };

void work(int rounds) {
    static uint8_t text[BYTES], packed[2 * BYTES], again[2 * BYTES];
    heatshrink_encoder *encoder = heatshrink_encoder_alloc(WINDOW_BITS, LOOKAHEAD_BITS);
    heatshrink_decoder *decoder = heatshrink_decoder_alloc(256, WINDOW_BITS, LOOKAHEAD_BITS);
    REQUIRE(encoder && decoder);
    fill_prose((char *)text, BYTES);
    for (int round = 0; round < rounds; round++) {
        size_t size = 0, length = 0, count;
        heatshrink_encoder_reset(encoder);
        heatshrink_decoder_reset(decoder);
        for (size_t at = 0; at < BYTES || heatshrink_encoder_finish(encoder) == HSER_FINISH_MORE; size += count) {
            if (at < BYTES) heatshrink_encoder_sink(encoder, text + at, BYTES - at, &count), at += count;
            heatshrink_encoder_poll(encoder, packed + size, sizeof packed - size, &count);
        }
        for (size_t at = 0; at < size; length += count) {
            heatshrink_decoder_sink(decoder, packed + at, size - at, &count), at += count;
            heatshrink_decoder_poll(decoder, again + length, sizeof again - length, &count);
        }
        REQUIRE(length == BYTES && !memcmp(text, again, BYTES));
        observe(size);
    }
    heatshrink_encoder_free(encoder);
    heatshrink_decoder_free(decoder);
}
