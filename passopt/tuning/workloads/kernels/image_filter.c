/* A picture made grey, blurred, cleaned by a median, searched for edges, and dithered. */
#include <stdlib.h>
#include "../harness.h"

enum { WIDTH = 200, HEIGHT = 120 };

static int clamp(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

ENTRY void to_grey(const uint8_t *rgb, uint8_t *grey, int count) {
    for (int at = 0; at < count; at++)
        grey[at] = (77 * rgb[3 * at] + 150 * rgb[3 * at + 1] + 29 * rgb[3 * at + 2]) >> 8;
}

ENTRY void blur(const uint8_t *in, uint8_t *out, int width, int height, const int *weights, int radius, int vertical) {
    for (int y = 0; y < height; y++)
        for (int x = 0; x < width; x++) {
            int sum = 0;
            for (int k = -radius; k <= radius; k++) {
                int at = vertical ? clamp(y + k, 0, height - 1) * width + x : y * width + clamp(x + k, 0, width - 1);
                sum += weights[k + radius] * in[at];
            }
            out[y * width + x] = sum >> 6;
        }
}

static void order(uint8_t *low, uint8_t *high) {
    if (*low > *high) {
        uint8_t held = *low;
        *low = *high;
        *high = held;
    }
}

ENTRY void median(const uint8_t *in, uint8_t *out, int width, int height) {
    for (int y = 1; y < height - 1; y++)
        for (int x = 1; x < width - 1; x++) {
            const uint8_t *middle = in + y * width + x;
            uint8_t near[5] = {middle[-width], middle[-1], middle[0], middle[1], middle[width]};
            for (int pass = 0; pass < 3; pass++)
                for (int at = 0; at < 4 - pass; at++) order(&near[at], &near[at + 1]);
            out[y * width + x] = near[2];
        }
}

ENTRY void find_edges(const uint8_t *in, uint8_t *out, int width, int height, int *histogram) {
    for (int y = 1; y < height - 1; y++)
        for (int x = 1; x < width - 1; x++) {
            const uint8_t *p = in + y * width + x;
            int across = p[1 - width] + 2 * p[1] + p[1 + width] - p[-1 - width] - 2 * p[-1] - p[width - 1];
            int down = p[width - 1] + 2 * p[width] + p[width + 1] - p[-width - 1] - 2 * p[-width] - p[1 - width];
            histogram[out[y * width + x] = clamp(abs(across) + abs(down), 0, 255)]++;
        }
}

ENTRY void dither(uint8_t *pixels, int width, int height) {
    int errors[2][WIDTH + 2] = {{0}};
    for (int y = 0; y < height; y++) {
        int *here = errors[y & 1] + 1, *below = errors[~y & 1] + 1;
        for (int x = -1; x <= width; x++) below[x] = 0;
        for (int x = 0; x < width; x++) {
            int wanted = pixels[y * width + x] + here[x] / 16, shown = wanted < 128 ? 0 : 255, error = wanted - shown;
            pixels[y * width + x] = shown;
            here[x + 1] += 7 * error;
            below[x - 1] += 3 * error;
            below[x] += 5 * error;
            below[x + 1] += error;
        }
    }
}

void work(int rounds) {
    static const int weights[2][7] = {{4, 16, 24, 16, 4}, {1, 6, 15, 20, 15, 6, 1}};
    static uint8_t rgb[3 * WIDTH * HEIGHT], grey[WIDTH * HEIGHT], spare[WIDTH * HEIGHT];
    fill_picture(rgb, WIDTH, HEIGHT, 3);
    for (int round = 0; round < rounds; round++) {
        int histogram[256] = {0}, height = HEIGHT - random_below(8), wide = round % 2;
        to_grey(rgb + 3 * WIDTH * (HEIGHT - height), grey, WIDTH * height);
        blur(grey, spare, WIDTH, height, weights[wide], 2 + wide, round / 2 % 2);
        median(spare, grey, WIDTH, height);
        find_edges(grey, spare, WIDTH, height, histogram);
        dither(grey, WIDTH, height);
        observe_bytes(histogram, sizeof histogram);
        observe_bytes(spare, sizeof spare);
        observe_bytes(grey, sizeof grey);
    }
}
