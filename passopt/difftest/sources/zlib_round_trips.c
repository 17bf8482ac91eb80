#include "sample.h"
#include "zlib.h"

static long pump(z_stream *stream, int (*step)(z_streamp, int), int flush, unsigned chunk) {
    int status;
    do {
        stream->avail_out = chunk;
        status = step(stream, flush);
    } while (status == Z_OK);
    observe(status);
    observe(stream->adler);
    return stream->total_out;
}

int main(void) {
    fill_sample();
    for (int level = 0; level <= 9; level++) {
        int window = level % 3 == 0 ? 15 : level % 3 == 1 ? 15 + 16 : -12; /* zlib, gzip and raw */
        z_stream out = {.next_in = sample, .avail_in = SAMPLE_BYTES, .next_out = packed};
        deflateInit2(&out, level, Z_DEFLATED, window, 1 + level % 9, level % 5);
        long size = pump(&out, deflate, Z_FINISH, 500 + 700 * level);
        deflateEnd(&out);
        observe_bytes(packed, size);
        z_stream in = {.next_in = packed, .avail_in = size, .next_out = unpacked};
        inflateInit2(&in, window);
        if (!came_back(pump(&in, inflate, Z_NO_FLUSH, level % 2 ? 100 : 9000))) return 1;
        packed[level * 7] ^= 0x55;
        inflateReset(&in);
        in.next_in = packed, in.avail_in = size, in.next_out = unpacked, in.avail_out = SAMPLE_BYTES;
        observe(inflate(&in, Z_FINISH));
        inflateEnd(&in);
    }
    observe(crc32_combine(crc32(0, sample, 999), crc32(0, sample + 999, 77), 77));
    observe(adler32_combine(adler32(1, sample, 999), adler32(1, sample + 999, 77), 77));
    print_checksum();
    return 0;
}
