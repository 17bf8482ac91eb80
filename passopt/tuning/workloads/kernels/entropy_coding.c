/* Round trips through an adaptive binary range coder, and through move-to-front with Rice codes. */
#include <string.h>
#include "../harness.h"

enum { TEXT_BYTES = 60000, BLOCK = 4000, SCALE_BITS = 12, ADAPTATION = 4, RICE_BITS = 3 };
typedef struct {
    uint32_t low, high, value;
    uint8_t *at;
    uint16_t chances[16][256];
} Coder;

static void start(Coder *coder, uint8_t *bytes) {
    coder->low = coder->value = 0, coder->high = UINT32_MAX, coder->at = bytes;
    for (int context = 0; context < 16; context++)
        for (int node = 0; node < 256; node++) coder->chances[context][node] = 1 << (SCALE_BITS - 1);
}

static int code_bit(Coder *coder, uint16_t *chance, int bit, int decoding) {
    uint32_t middle = coder->low + (uint32_t)((uint64_t)(coder->high - coder->low) * *chance >> SCALE_BITS);
    if (decoding) bit = coder->value <= middle;
    if (bit) coder->high = middle, *chance += ((1 << SCALE_BITS) - *chance) >> ADAPTATION;
    else coder->low = middle + 1, *chance -= *chance >> ADAPTATION;
    while ((coder->low ^ coder->high) >> 24 == 0) {
        if (decoding) coder->value = coder->value << 8 | *coder->at++;
        else *coder->at++ = coder->low >> 24;
        coder->low <<= 8;
        coder->high = coder->high << 8 | 255;
    }
    return bit;
}

ENTRY int range_encode(Coder *coder, const uint8_t *text, int count, uint8_t *packed) {
    start(coder, packed);
    for (int at = 0, last = 0; at < count; last = text[at++])
        for (int bit = 7, node = 1; bit >= 0; bit--)
            node = 2 * node + code_bit(coder, &coder->chances[last & 15][node], text[at] >> bit & 1, 0);
    for (int shift = 24; shift >= 0; shift -= 8) *coder->at++ = coder->low >> shift;
    return coder->at - packed;
}

ENTRY void range_decode(Coder *coder, uint8_t *packed, uint8_t *text, int count) {
    start(coder, packed);
    for (int at = 0; at < 4; at++) coder->value = coder->value << 8 | *coder->at++;
    for (int at = 0, last = 0; at < count; last = text[at++]) {
        int node = 1;
        while (node < 256) node = 2 * node + code_bit(coder, &coder->chances[last & 15][node], 0, 1);
        text[at] = node - 256;
    }
}

ENTRY int rice_encode(const uint8_t *text, int count, uint8_t *packed) {
    uint8_t recent[256], *out = packed;
    uint64_t bits = 0;
    int filled = 0;
    for (int at = 0; at < 256; at++) recent[at] = at;
    for (int at = 0; at < count; at++) {
        int rank = 0;
        for (uint8_t moving = recent[0], next; moving != text[at]; moving = next)
            next = recent[++rank], recent[rank] = moving;
        recent[0] = text[at];
        filled += rank >> RICE_BITS;
        bits |= (uint64_t)(2 * (rank & ((1 << RICE_BITS) - 1)) + 1) << filled;
        for (filled += RICE_BITS + 1; filled >= 8; filled -= 8, bits >>= 8) *out++ = bits;
    }
    *out++ = bits;
    return out - packed;
}

static int bit_at(const uint8_t *packed, int position) { return packed[position / 8] >> position % 8 & 1; }

ENTRY void rice_decode(const uint8_t *packed, uint8_t *text, int count) {
    uint8_t recent[256];
    for (int at = 0; at < 256; at++) recent[at] = at;
    for (int at = 0, position = 0; at < count; at++) {
        int rank = 0;
        while (!bit_at(packed, position++)) rank += 1 << RICE_BITS;
        for (int bit = 0; bit < RICE_BITS; bit++) rank += bit_at(packed, position++) << bit;
        text[at] = recent[rank];
        for (; rank > 0; rank--) recent[rank] = recent[rank - 1];
        recent[0] = text[at];
    }
}

void work(int rounds) {
    static uint8_t text[TEXT_BYTES], packed[8 * BLOCK], back[2][BLOCK];
    static Coder coder;
    fill_prose((char *)text, TEXT_BYTES);
    for (int round = 0; round < rounds; round++) {
        const uint8_t *block = text + random_below(TEXT_BYTES - BLOCK);
        int count = BLOCK - random_below(100);
        observe_bytes(packed, range_encode(&coder, block, count, packed));
        range_decode(&coder, packed, back[0], count);
        observe_bytes(packed, rice_encode(block, count, packed));
        rice_decode(packed, back[1], count);
        REQUIRE(!memcmp(block, back[0], count) && !memcmp(block, back[1], count));
    }
}
