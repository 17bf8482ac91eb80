/* Decodes an image with stb_image, and writes its size and RGB pixels to standard output as a PPM file.
 *
 *     passopt infer /usr/include/stb/stb_image.h -o stb_image.o -- -x c -DSTB_IMAGE_IMPLEMENTATION
 *     cc examples/decode_image.c stb_image.o -lm -o decode_image
 */
#include <stb/stb_image.h>
#include <stdio.h>

int main(int count, char **words) {
    if (count != 2) {
        fputs("usage: decode_image IMAGE > OUT.ppm\n", stderr);
        return 2;
    }
    int width, height, channels;
    unsigned char *pixels = stbi_load(words[1], &width, &height, &channels, 3);
    if (!pixels) {
        fprintf(stderr, "%s: %s\n", words[1], stbi_failure_reason());
        return 1;
    }
    printf("P6\n%d %d\n255\n", width, height);
    fwrite(pixels, 3, (size_t)width * (size_t)height, stdout);
    stbi_image_free(pixels);
    return 0;
}
