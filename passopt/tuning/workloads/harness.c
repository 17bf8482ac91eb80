#include "harness.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORDS = 1024, WORD_ROOM = 16, MOST_ROUNDS = 100000000 };

uint64_t random_state = 2026, checksum;
static char words[WORDS][WORD_ROOM];
static uint8_t word_lengths[WORDS];

void observe_bytes(const void *bytes, size_t count) {
    const uint8_t *at = bytes;
    uint64_t sum = count, sum_of_sums = 0, word; /* Fletcher's sums: a small cost beside the work */
    for (; count >= sizeof word; count -= sizeof word, at += sizeof word) {
        memcpy(&word, at, sizeof word);
        sum += word ^ word >> 32;
        sum_of_sums += sum;
    }
    while (count--) sum = sum * 257 + *at++;
    observe(sum);
    observe(sum_of_sums);
}

void fail(const char *condition) {
    fprintf(stderr, "failed: %s\n", condition);
    exit(1);
}

static void make_words(void) {
    static const char consonants[] = "tnshrdlcmwfgpbvk", vowels[] = "eaoiuy";
    for (int word = 0; word < WORDS; word++) {
        word_lengths[word] = 2 + random_below(word < 32 ? 3 : 10);
        for (int at = 0; at < word_lengths[word]; at++)
            words[word][at] =
                (at + word) % 2 ? vowels[random_below(1 + random_below(6))] : consonants[random_below(16)];
    }
}

char *put_word(char *at) {
    int word = random_skewed(WORDS);
    memcpy(at, words[word], WORD_ROOM);
    return at + word_lengths[word];
}

char *put_number(char *at, unsigned number) {
    if (number >= 10) at = put_number(at, number / 10);
    *at = (char)('0' + number % 10);
    return at + 1;
}

char *put_text(char *at, const char *text) {
    while (*text) *at++ = *text++;
    return at;
}

void fill_prose(char *text, int count) {
    static const char *const gaps[] = {", ", ". ", ".\n", " the ", " of "};
    char *at = text, *end = text + count;
    while (end - at > 2 * WORD_ROOM) {
        int gap = random_below(20);
        at = put_text(put_word(at), gap < 5 ? gaps[gap] : " ");
    }
    memset(at, ' ', end - at);
}

void fill_source_code(char *text, int count) {
    static const char *const lines[] = {
        "    @ = @ + @[#];\n",
        "    if (@ <= # && @->@ != 0x#) {\n",
        "    }\n",
        "    return @(@, \"@ @\\n\");\n",
        "    /* @ @ @ @ */\n",
        "    for (int @ = 0; @ < #; @++)\n",
        "    @ *= #.#e-3; // @ @\n",
        "static int @(char *@) {\n",
        "    while (@ >> # == 'x') @--;\n",
    };
    char *at = text, *end = text + count;
    while (end - at > 128)
        for (const char *line = lines[random_below(sizeof lines / sizeof *lines)]; *line; line++) {
            if (*line == '@') at = put_word(at);
            else if (*line == '#') at = put_number(at, 1 + random_skewed(5000));
            else *at++ = *line;
        }
    memset(at, ' ', end - at);
}

/* Smooth shading, with patches that are flat, grainy or striped. */
void fill_picture(uint8_t *pixels, int width, int height, int channels) {
    uint32_t scene = random_word();
    for (int y = 0; y < height; y++)
        for (int x = 0; x < width;) {
            uint32_t patch = (scene + (x + y / 3) / 23 * 97 + y / 19 * 31) * 2654435761u;
            int grain = patch >> 30 ? (2 << (patch >> 30)) - 1 : 0, stripes = patch & 0x300000 ? 0 : 40;
            for (int run = 0; run < 8 && x < width; run++, x++) {
                uint32_t shade = (grain ? abs((x + 2 * y) % 128 - 64) : 0) + (x & 4 ? stripes : 0),
                         noise = random_word();
                for (int channel = 0; channel < channels; channel++)
                    *pixels++ = shade + (patch >> 6 * channel & 127) + (noise >> 8 * channel & grain);
            }
        }
}

int main(int count, char **arguments) {
    long rounds = count == 2 || count == 3 ? strtol(arguments[1], NULL, 10) : 0;
    if (rounds < 1 || rounds > MOST_ROUNDS) {
        fprintf(stderr, "usage: %s ROUNDS [SEED]\n", arguments[0]);
        return 2;
    }
    if (count == 3) random_state += strtoull(arguments[2], NULL, 10) * 0x9E3779B97F4A7C15u;
    make_words();
    work((int)rounds);
    printf("%016" PRIx64 "\n", checksum);
    return 0;
}
