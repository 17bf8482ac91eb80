/* Feeds logger.c a session over a noisy line, and prints what it says. */
#include <stdio.h>

#include "logger.h"

static struct logger state;
static uint32_t seed = 1;

static uint8_t noise(void) {
    seed = seed * 1664525u + 1013904223u;
    return (uint8_t)(seed >> 24);
}

static void flush(void) {
    fwrite(state.output, 1, state.output_length, stdout);
    state.output_length = 0;
}

static void send(const uint8_t *message, size_t length) {
    uint8_t wire[2 * LOGGER_FRAME + 6];
    size_t count = logger_encode(message, length, wire);
    for (size_t i = 0; i < count; i++) logger_receive(&state, noise() ? wire[i] : noise());
    flush();
}

int main(void) {
    static const char *const commands[] = {
        "limits 1 -150 +300", "limits 2 5 5", "stats 0", "STATS 1", "stats 2", "stats 9", "link", "reboot",
    };
    logger_start(&state);
    send((const uint8_t[]){3, 0, 0, 50, 1, 0x7e}, 6);
    for (unsigned round = 0; round < 16; round++) {
        for (uint8_t channel = 0; channel < 3; channel++) {
            uint8_t batch[8] = {round % 3 ? 2 : 1, channel};
            for (size_t i = 3; i < sizeof batch; i++) batch[i] = noise();
            send(batch, round % 3 ? sizeof batch : 4);
        }
        logger_command(&state, commands[round % 8]);
        flush();
    }
    send((const uint8_t *)"\4link", 5);
    return 0;
}
