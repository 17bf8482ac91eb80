/* PNG files for the decoder. stb's own writer would take a large part of a short run. */
#include <string.h>
#include "../harness.h"

enum { SIDE = 80, ROW = 3 * SIDE, RAW = SIDE * (ROW + 1) };
static uint8_t *out;
static uint32_t pending, pending_count;

static void put_bits(uint32_t bits, int count) {
    pending |= bits << pending_count;
    for (pending_count += count; pending_count >= 8; pending_count -= 8, pending >>= 8) *out++ = pending;
}

static void put_code(uint32_t code, int length) { put_bits(__builtin_bitreverse32(code) >> (32 - length), length); }

/* One block in the fixed Huffman code, with matches of 3 to 10 bytes. */
static void deflate(const uint8_t *raw) {
    uint16_t last[4096] = {0};
    put_bits(0x0178, 16);
    put_bits(3, 3);
    for (int at = 0; at < RAW;) {
        uint16_t *slot = &last[(raw[at] * 961 + raw[at + 1] * 31 + raw[at + 2]) % 4096];
        int back = at - *slot, length = 0;
        *slot = at;
        while (back && length < 10 && at + length < RAW && raw[at + length] == raw[at + length - back]) length++;
        if (length < 3) {
            put_code(raw[at] < 144 ? 0x30 + raw[at] : 0x100 + raw[at], raw[at] < 144 ? 8 : 9);
            at++;
            continue;
        }
        int extra = --back < 4 ? 0 : 30 - __builtin_clz(back);
        put_code(length - 2, 7);
        put_code(2 * extra + (back >> extra), 5);
        put_bits(back & ((1 << extra) - 1), extra);
        at += length;
    }
    put_bits(0, 7);
    put_bits(0, -pending_count % 8);
}

static int predict(int filter, int left, int above, int corner) {
    if (filter < 4) return filter == 1 ? left : filter == 2 ? above : (left + above) / 2;
    int a = __builtin_abs(above - corner), b = __builtin_abs(left - corner),
        c = __builtin_abs(left + above - 2 * corner);
    return a <= b && a <= c ? left : b <= c ? above : corner;
}

/* The checksums are left at zero: stb_image reads none of them. */
int encode(int number, uint8_t *file) {
    static const uint8_t head[] = {137, 'P', 'N', 'G', 13, 10,   26, 10, 0, 0,    0,   13,  'I', 'H',
                                   'D', 'R', 0,   0,   0,  SIDE, 0,  0,  0, SIDE, 8,   2,   0,   0,
                                   0,   0,   0,   0,   0,  0,    0,  0,  0, 'I',  'D', 'A', 'T'};
    static const uint8_t tail[] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 'I', 'E', 'N', 'D', 0, 0, 0, 0};
    static uint8_t pixels[SIDE + 1][ROW], raw[RAW + 2];
    fill_picture((uint8_t *)pixels + ROW, SIDE, SIDE, 3);
    uint8_t *at = raw;
    for (int y = 1; y <= SIDE; y++) {
        int filter = *at++ = 1 + (number + y / 4) % 4;
        for (int x = 0; x < ROW; x++)
            *at++ = pixels[y][x] -
                    predict(filter, x < 3 ? 0 : pixels[y][x - 3], pixels[y - 1][x], x < 3 ? 0 : pixels[y - 1][x - 3]);
    }
    memcpy(file, head, sizeof head);
    out = file + sizeof head;
    deflate(raw);
    int length = out - file - sizeof head + 4;
    file[sizeof head - 6] = length >> 8;
    file[sizeof head - 5] = length & 255;
    memcpy(out, tail, sizeof tail);
    return out + sizeof tail - file;
}
