/* littlefs on a block device in RAM: write files, mount again, and read them back. */
#include <stdio.h>

#include "lfs.h"
#include "sample.h"

enum { BLOCK = 512, BLOCKS = 64, CACHE = 64, FILES = 6, LENGTH = 1500 };

static unsigned char disk[BLOCKS][BLOCK], buffers[4][CACHE], text[LENGTH];

static int read_block(const struct lfs_config *config, lfs_block_t block, lfs_off_t at, void *to, lfs_size_t n) {
    memcpy(to, &disk[block][at], n);
    return 0;
}

static int program(const struct lfs_config *config, lfs_block_t block, lfs_off_t at, const void *from, lfs_size_t n) {
    memcpy(&disk[block][at], from, n);
    return 0;
}

static int erase(const struct lfs_config *config, lfs_block_t block) {
    memset(disk[block], 0xff, BLOCK);
    return 0;
}

static int flush(const struct lfs_config *config) { return 0; }

static const struct lfs_config config = {
    .read = read_block, .prog = program, .erase = erase, .sync = flush,
    .read_size = 16, .prog_size = 16, .block_size = BLOCK, .block_count = BLOCKS, .block_cycles = 100,
    .cache_size = CACHE, .lookahead_size = 16,
    .read_buffer = buffers[0], .prog_buffer = buffers[1], .lookahead_buffer = buffers[2],
};
static const struct lfs_file_config file_config = {.buffer = buffers[3]};
static lfs_t fs;
static lfs_file_t file;

int main(void) {
    char name[] = "logs/0";
    struct lfs_info info;
    if (lfs_format(&fs, &config) || lfs_mount(&fs, &config) || lfs_mkdir(&fs, "logs")) return 1;
    for (int n = 0; n < FILES; n++) {
        name[5] = '0' + n;
        for (int i = 0; i < LENGTH; i++) text[i] = i * 7 + n;
        if (lfs_file_opencfg(&fs, &file, "new", LFS_O_WRONLY | LFS_O_CREAT, &file_config)) return 2;
        if (lfs_file_write(&fs, &file, text, LENGTH) != LENGTH || lfs_file_close(&fs, &file)) return 3;
        if (lfs_rename(&fs, "new", name)) return 4;
    }
    if (lfs_unmount(&fs) || lfs_mount(&fs, &config)) return 5;
    for (int n = 0; n < FILES; n++) {
        name[5] = '0' + n;
        if (lfs_file_opencfg(&fs, &file, name, LFS_O_RDONLY, &file_config)) return 6;
        if (lfs_file_read(&fs, &file, text, LENGTH) != LENGTH || lfs_file_close(&fs, &file)) return 7;
        for (int i = 0; i < LENGTH; i++)
            if (text[i] != (unsigned char)(i * 7 + n)) return 8;
        if (lfs_remove(&fs, name) || lfs_stat(&fs, name, &info) != LFS_ERR_NOENT) return 9;
    }
    printf("%x\n", checksum(disk, sizeof disk));
    return lfs_unmount(&fs);
}
