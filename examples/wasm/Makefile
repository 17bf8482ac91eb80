# make CC="passopt cc clang-22" && node run.mjs logger.wasm
# Debian's wasi-libc is for the target's older name, of which clang warns.
CFLAGS = --target=wasm32-wasi -Wno-deprecated -Oz -flto
VPATH = ..

logger.wasm: logger.o logger_main.o
	$(CC) $(CFLAGS) -Wl,--strip-all $^ -o $@
