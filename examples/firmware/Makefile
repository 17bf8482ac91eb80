CC = clang
CFLAGS = --target=arm-none-eabi -mcpu=cortex-m4 -Oz -flto -isystem /usr/include/newlib
LDFLAGS = -fuse-ld=lld -nostdlib -Wl,--gc-sections -L/usr/lib/arm-none-eabi/newlib/thumb/v7e-m/nofp

firmware.elf: startup.o sensor.o storage.o console.o main.o
	$(CC) $(CFLAGS) $(LDFLAGS) -T firmware.ld $^ -lc_nano -lrdimon_nano -o $@
