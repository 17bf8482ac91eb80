/* littlefs on a RAM disk: files are written, added to, read, listed and removed. */
#include <bd/lfs_rambd.h>
#include <lfs.h>
#include "../harness.h"

enum { BLOCK = 1024, BLOCKS = 256, FOLDERS = 3, FILES = 8, LONGEST = 3000 };

static void use_file(lfs_t *disk, const char *path, const char *text) {
    static char back[256];
    lfs_file_t file;
    struct lfs_info info;
    int exists = lfs_stat(disk, path, &info) == 0, action = random_below(8);
    if (exists && action == 0) {
        REQUIRE(lfs_remove(disk, path) == 0);
        return;
    }
    if (exists && action < 5) {
        REQUIRE(lfs_file_open(disk, &file, path, LFS_O_RDONLY) == 0);
        for (int count; (count = lfs_file_read(disk, &file, back, sizeof back)) > 0;) observe_bytes(back, count);
    } else {
        int length = 1 + random_skewed(LONGEST), adding = exists && action == 5 && info.size < LONGEST;
        REQUIRE(lfs_file_open(disk, &file, path, LFS_O_WRONLY | LFS_O_CREAT | (adding ? LFS_O_APPEND : LFS_O_TRUNC)) ==
                0);
        REQUIRE(lfs_file_write(disk, &file, text + random_below(LONGEST), length) == length);
    }
    REQUIRE(lfs_file_close(disk, &file) == 0);
}

static void list_folder(lfs_t *disk, const char *path) {
    lfs_dir_t folder;
    struct lfs_info info;
    REQUIRE(lfs_dir_open(disk, &folder, path) == 0);
    while (lfs_dir_read(disk, &folder, &info) > 0) observe(info.type == LFS_TYPE_REG ? info.size : 0);
    REQUIRE(lfs_dir_close(disk, &folder) == 0);
}

void work(int rounds) {
    static const char *const folders[FOLDERS] = {"logs", "settings", "cache"};
    static char text[2 * LONGEST];
    lfs_t disk;
    lfs_rambd_t memory;
    struct lfs_rambd_config geometry = {.read_size = 16, .prog_size = 16, .erase_size = BLOCK, .erase_count = BLOCKS};
    struct lfs_config config = {
        .context = &memory,
        .read = lfs_rambd_read,
        .prog = lfs_rambd_prog,
        .erase = lfs_rambd_erase,
        .sync = lfs_rambd_sync,
        .read_size = 16,
        .prog_size = 16,
        .block_size = BLOCK,
        .block_count = BLOCKS,
        .block_cycles = 500,
        .cache_size = 64,
        .lookahead_size = 16,
    };
    fill_prose(text, sizeof text);
    REQUIRE(lfs_rambd_create(&config, &geometry) == 0 && lfs_format(&disk, &config) == 0 &&
            lfs_mount(&disk, &config) == 0);
    for (int folder = 0; folder < FOLDERS; folder++) REQUIRE(lfs_mkdir(&disk, folders[folder]) == 0);
    for (int round = 0; round < rounds; round++) {
        for (int use = 0; use < 10; use++) {
            char path[32], *name = put_text(put_text(path, folders[random_below(FOLDERS)]), "/file");
            *put_number(name, random_below(FILES)) = 0;
            use_file(&disk, path, text);
        }
        list_folder(&disk, folders[round % FOLDERS]);
    }
    observe(lfs_fs_size(&disk));
    REQUIRE(lfs_unmount(&disk) == 0 && lfs_rambd_destroy(&config) == 0);
}
