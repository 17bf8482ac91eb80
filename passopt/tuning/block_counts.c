/* Linked into a program with block counters. At exit it appends them to the file PASSOPT_COUNTS. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

extern char __start_passopt_counts[], __stop_passopt_counts[];

/* The lowest priority that a program may use, so it runs after the program's own destructors. */
__attribute__((destructor(101))) static void write_counts(void) {
    const char *destination = getenv("PASSOPT_COUNTS");
    int file = destination ? open(destination, O_WRONLY | O_APPEND) : -1;
    if (file >= 0 && write(file, __start_passopt_counts, __stop_passopt_counts - __start_passopt_counts) >= 0)
        close(file);
}
