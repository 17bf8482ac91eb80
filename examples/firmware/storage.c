/* A page of samples, each stored as its difference from the one before, in as few bytes as it needs. */
#include "logger.h"

static uint8_t page[PAGE_BYTES]; /* stands for a page of flash */
static unsigned written, consumed;
static struct sample last_written, last_read;

/* Code that writes flash cannot run from it, so the linker script puts this section in RAM. */
__attribute__((section(".ramfunc"), noinline)) static void program(const uint8_t *bytes, unsigned count) {
    while (count--) ((volatile uint8_t *)page)[written++] = *bytes++;
}

int storage_append(const struct sample *sample) {
    uint8_t record[3 * CHANNELS];
    unsigned length = 0;
    for (int channel = 0; channel < CHANNELS; channel++) {
        int step = sample->values[channel] - last_written.values[channel];
        unsigned code = step < 0 ? -2 * step - 1 : 2 * step;
        for (; code >= 128; code >>= 7) record[length++] = code | 128;
        record[length++] = code;
    }
    if (written + length > PAGE_BYTES) return 0;
    program(record, length);
    last_written = *sample;
    return 1;
}

int storage_next(struct sample *sample) {
    if (consumed == written) return 0;
    for (int channel = 0; channel < CHANNELS; channel++) {
        int code = 0, shift = 0;
        do {
            code |= (page[consumed] & 127) << shift;
            shift += 7;
        } while (page[consumed++] & 128);
        last_read.values[channel] += code & 1 ? -(code + 1) / 2 : code / 2;
    }
    *sample = last_read;
    return 1;
}

void storage_rewind(void) {
    consumed = 0;
    last_read = (struct sample){0};
}

uint16_t storage_crc(void) {
    uint16_t crc = 0xFFFF;
    for (unsigned at = 0; at < written; at++) {
        crc ^= page[at] << 8;
        for (int bit = 0; bit < 8; bit++) crc = crc & 0x8000 ? crc << 1 ^ 0x1021 : crc << 1;
    }
    return crc;
}
