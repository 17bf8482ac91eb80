#include <stdint.h>

void observe(uint64_t value); /* adds it to a checksum */
void print_checksum(void);
