/* The loader has set up the stack. */
MEMORY { FLASH (rx) : ORIGIN = 0x20000000, LENGTH = 1M }
ENTRY(reset)
SECTIONS {
    .text : { *(.text*) *(.rodata* .srodata*) } > FLASH
    /DISCARD/ : { *(.eh_frame) }
}
