#include "lz4.h"
#include "lz4frame.h"
#include "lz4hc.h"
#include "sample.h"

int main(void) {
    char *in = (char *)sample, *middle = (char *)packed, *out = (char *)unpacked;
    fill_sample();
    for (int level = -3; level <= 12; level += 3) {
        int size = level > 0 ? LZ4_compress_HC(in, middle, SAMPLE_BYTES, sizeof packed, level)
                             : LZ4_compress_fast(in, middle, SAMPLE_BYTES, sizeof packed, 1 - level);
        observe_bytes(packed, size);
        if (!came_back(LZ4_decompress_safe(middle, out, size, SAMPLE_BYTES))) return 1;
        observe(LZ4_decompress_safe_partial(middle, out, size, 1000, SAMPLE_BYTES));
        observe(LZ4_decompress_safe(middle, out, size / 2, SAMPLE_BYTES));

        LZ4F_preferences_t wishes = {.compressionLevel = level};
        wishes.frameInfo.blockMode = level & 1;
        wishes.frameInfo.contentChecksumFlag = LZ4F_contentChecksumEnabled;
        wishes.frameInfo.blockChecksumFlag = LZ4F_blockChecksumEnabled;
        size_t framed = LZ4F_compressFrame(packed, sizeof packed, sample, SAMPLE_BYTES, &wishes), read = 0, written = 0;
        observe_bytes(packed, framed);
        LZ4F_dctx *context;
        LZ4F_createDecompressionContext(&context, LZ4F_VERSION);
        for (size_t more = 1; more;) {
            size_t room = SAMPLE_BYTES - written, given = framed - read < 777 ? framed - read : 777;
            more = LZ4F_decompress(context, out + written, &room, middle + read, &given, NULL);
            if (LZ4F_isError(more)) return 2;
            read += given, written += room;
        }
        LZ4F_freeDecompressionContext(context);
        if (!came_back(written)) return 3;
    }
    return 0;
}
