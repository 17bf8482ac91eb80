# littlefs's own Makefile makes the static library. The flags of the command line take the place of its own.
out/program:
	mkdir -p out
	$(MAKE) -C project liblfs.a SRC="lfs.c lfs_util.c bd/lfs_rambd.c" CFLAGS="$(CFLAGS) -I. -DLFS_NO_DEBUG"
	$(CC) $(CFLAGS) -Iproject -c drivers/littlefs.c harness.c
	$(CC) $(CFLAGS) littlefs.o harness.o -Lproject -llfs -o $@
