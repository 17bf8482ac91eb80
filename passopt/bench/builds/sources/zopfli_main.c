/* Compresses a text in each of Zopfli's formats. */
#include <stdio.h>
#include <stdlib.h>

#include "sample.h"
#include "zopfli.h"

static unsigned char text[3000];

int main(void) {
    ZopfliOptions options;
    ZopfliInitOptions(&options);
    fill(text, sizeof text);
    for (ZopfliFormat format = ZOPFLI_FORMAT_GZIP; format <= ZOPFLI_FORMAT_DEFLATE; format++) {
        unsigned char *packed = NULL;
        size_t length = 0;
        options.numiterations = 2 + format;
        ZopfliCompress(&options, format, text, sizeof text, &packed, &length);
        if (length == 0 || length > sizeof text / 2) return 1;
        printf("%u %x\n", (unsigned)length, checksum(packed, length));
        free(packed);
    }
    return 0;
}
