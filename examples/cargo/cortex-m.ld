/* An STM32F405, as on qemu's netduinoplus2 board. The program has no static variable, so RAM is all stack. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x08000000, LENGTH = 1M
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 128K
}
ENTRY(reset)
SECTIONS {
    .text : { LONG(ORIGIN(RAM) + LENGTH(RAM)) KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    /DISCARD/ : { *(.ARM.exidx*) }
}
