/* LZ4 frames at a fast and a high level, and back. */
#include <stdio.h>
#include <string.h>

#include "lz4frame.h"
#include "sample.h"

static unsigned char text[20000], packed[24000], again[sizeof text];

int main(void) {
    fill(text, sizeof text);
    for (int level = 0; level <= 12; level += 6) {
        LZ4F_preferences_t preferences = {.compressionLevel = level, .frameInfo.contentChecksumFlag = 1};
        LZ4F_dctx *reader;
        size_t length = LZ4F_compressFrame(packed, sizeof packed, text, sizeof text, &preferences), room = sizeof again;
        if (LZ4F_isError(length) || LZ4F_createDecompressionContext(&reader, LZ4F_VERSION)) return 1;
        memset(again, 0, room);
        if (LZ4F_decompress(reader, again, &room, packed, &length, NULL) || memcmp(text, again, sizeof text)) return 2;
        LZ4F_freeDecompressionContext(reader);
        printf("%d %u %x\n", level, (unsigned)length, checksum(packed, length));
    }
    return 0;
}
