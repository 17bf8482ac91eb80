# LITTLEFS names littlefs's folder. CFLAGS has the target, the level and the C library's headers.
VPATH = $(LITTLEFS)
OBJECTS = start.o main.o lfs.o lfs_util.o
OPTIONS = -DLFS_NO_MALLOC -DLFS_NO_ASSERT -DLFS_NO_DEBUG -DLFS_NO_WARN -DLFS_NO_ERROR

firmware.elf: $(OBJECTS)
	$(CC) $(CFLAGS) -fuse-ld=lld -nostdlib -T firmware.ld $(LDFLAGS) $^ -o $@

# A loop in the start-up code must not become a call to itself.
start.o: OPTIONS += -ffreestanding -fno-lto

%.o: %.c
	$(CC) $(CFLAGS) $(OPTIONS) -I$(LITTLEFS) -c $< -o $@
