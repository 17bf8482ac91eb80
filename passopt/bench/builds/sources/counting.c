/* Runs a workload on qemu's MPS2 board, and prints the ticks of its first timer that went by. */
#include <stdio.h>

int workload_main(int count, char **arguments);

int main(void) {
    volatile unsigned *control = (volatile unsigned *)0x40000000, *value = control + 1, *reload = control + 2;
    *reload = *value = ~0u;
    *control = 1;
    int status = workload_main(2, (char *[]){"workload", ROUNDS, 0});
    printf("%u\n", ~*value);
    return status;
}
