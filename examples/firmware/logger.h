#include <stdint.h>

enum { CHANNELS = 3, PAGE_BYTES = 256 };

struct sample {
    int16_t values[CHANNELS];
};

/* sensor.c */
void sensor_start(void);
void sensor_read(struct sample *sample);

/* storage.c: the first two return 0 when the page has no more room, or no more samples. */
int storage_append(const struct sample *sample);
int storage_next(struct sample *sample);
void storage_rewind(void);
uint16_t storage_crc(void);

/* console.c: returns 0 if the line is not a command. */
int console_run(const char *line);
