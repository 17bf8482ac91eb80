/* A timer interrupt samples a made-up sensor into a queue, and readings are the median of three samples. */
#include "logger.h"

enum { QUEUE = 8, WINDOW = 3 };

static volatile uint32_t *const systick = (uint32_t *)0xE000E010;
static volatile struct sample queue[QUEUE];
static volatile unsigned head, tail;

__attribute__((interrupt)) void SysTick_Handler(void) {
    static uint32_t noise = 1;
    if (head - tail == QUEUE) return;
    for (int channel = 0; channel < CHANNELS; channel++) {
        noise = noise * 1103515245 + 12345;
        queue[head % QUEUE].values[channel] = 200 * channel + (1 - channel) * head + (noise >> 26 << channel);
    }
    head++;
}

void sensor_start(void) {
    systick[1] = 20000; /* cycles between interrupts */
    systick[0] = 7;
}

void sensor_read(struct sample *sample) {
    while (head - tail < WINDOW) __asm__ volatile("wfi");
    for (int channel = 0; channel < CHANNELS; channel++) {
        int16_t sorted[WINDOW];
        for (int n = 0; n < WINDOW; n++) {
            int16_t value = queue[(tail + n) % QUEUE].values[channel];
            int at = n;
            for (; at > 0 && sorted[at - 1] > value; at--) sorted[at] = sorted[at - 1];
            sorted[at] = value;
        }
        sample->values[channel] = sorted[WINDOW / 2];
    }
    tail += WINDOW;
}
