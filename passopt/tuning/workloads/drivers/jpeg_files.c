/* JPEG files for the decoder. The writer shifts bits out of a signed int, which clang compiles as a plain shift. */
#define STB_IMAGE_WRITE_IMPLEMENTATION
#define STB_IMAGE_WRITE_STATIC
#define STBI_WRITE_NO_STDIO
#include <stb_image_write.h>
#include "../harness.h"

enum { WIDTH = 112, HEIGHT = 80 };

static void append(void *end, void *bytes, int count) {
    memcpy(*(uint8_t **)end, bytes, count);
    *(uint8_t **)end += count;
}

int encode(int number, uint8_t *file) {
    static uint8_t pixels[3 * WIDTH * HEIGHT];
    uint8_t *end = file;
    fill_picture(pixels, WIDTH, HEIGHT, 3);
    REQUIRE(stbi_write_jpg_to_func(append, &end, WIDTH, HEIGHT, 3, pixels, 90 - number));
    return end - file;
}
