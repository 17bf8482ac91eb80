#ifndef LOGGER_H
#define LOGGER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LOGGER_CHANNELS = 4, LOGGER_DEPTH = 24, LOGGER_FRAME = 48 };

/* Samples are in hundredths of a unit. */
struct channel {
    int16_t samples[LOGGER_DEPTH], low, high;
    int32_t smooth;
    uint8_t next, count;
    int8_t alarm;
};

struct statistics {
    int16_t least, most, mean, median;
    uint16_t deviation;
};

struct logger {
    struct channel channels[LOGGER_CHANNELS];
    uint16_t frames, corrupt, rejected, overruns;
    uint8_t frame[LOGGER_FRAME], state;
    size_t frame_length, output_length;
    char output[256]; /* text for the console; the caller sends it and sets output_length to 0 */
};

void logger_start(struct logger *log);
void logger_receive(struct logger *log, uint8_t byte);
void logger_record(struct logger *log, unsigned channel, int16_t value);
void logger_command(struct logger *log, const char *text);
bool logger_statistics(const struct logger *log, unsigned channel, struct statistics *out);
/* `out` needs room for 2 * length + 6 bytes. */
size_t logger_encode(const uint8_t *message, size_t length, uint8_t *out);

#endif
