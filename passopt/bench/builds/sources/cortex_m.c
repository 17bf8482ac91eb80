/* Start-up code for a Cortex-M with newlib, which prints and exits through semihosting. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern char data_start[], data_end[], data_source[], bss_start[], bss_end[], stack_top[];
void initialise_monitor_handles(void);
int main(void);

void reset(void) {
#ifdef __ARM_FP
    *(volatile unsigned *)0xE000ED88 |= 0xF << 20; /* turns the floating-point unit on */
    __asm__ volatile("dsb\n isb" ::: "memory");
#endif
    memcpy(data_start, data_source, data_end - data_start);
    memset(bss_start, 0, bss_end - bss_start);
    initialise_monitor_handles();
    exit(main());
}

static void fault(void) { _exit(99); }

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, reset, fault, fault};
