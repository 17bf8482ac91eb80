/* The vector table and the reset handler. Output and the exit code go to the debugger, through semihosting. */
#include <stdlib.h>
#include <string.h>

extern char data_start[], data_end[], data_source[], bss_start[], bss_end[], stack_top[];
void initialise_monitor_handles(void);
int main(void);

void Reset_Handler(void) {
    memcpy(data_start, data_source, data_end - data_start);
    memset(bss_start, 0, bss_end - bss_start);
    initialise_monitor_handles();
    exit(main());
}

void Default_Handler(void) { _Exit(99); }
void SysTick_Handler(void) __attribute__((weak, alias("Default_Handler")));

__attribute__((section(".vectors"), used)) static void *const vectors[] = {
    stack_top, Reset_Handler, Default_Handler, Default_Handler, [15] = SysTick_Handler,
};
