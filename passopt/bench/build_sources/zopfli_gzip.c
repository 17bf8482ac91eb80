/* The named file as gzip on standard output. The source distribution lacks Zopfli's own program. */
#include <stdio.h>

#include "zopfli.h"

int main(int count, char **words) {
    static unsigned char input[1 << 20];
    unsigned char *packed = NULL;
    size_t length = fread(input, 1, sizeof input, fopen(words[1], "rb")), packed_length = 0;
    ZopfliOptions options;
    ZopfliInitOptions(&options);
    ZopfliCompress(&options, ZOPFLI_FORMAT_GZIP, input, length, &packed, &packed_length);
    return fwrite(packed, 1, packed_length, stdout) != packed_length;
}
