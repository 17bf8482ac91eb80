/* For qemu's virt board, with the symbols that picolibc's start-up code reads. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x80000000, LENGTH = 256K
    RAM (rw) : ORIGIN = 0x80200000, LENGTH = 32M
}
ENTRY(_start)
SECTIONS {
    .text : { KEEP(*(.text.init.enter)) *(.text*) } > FLASH
    .rodata : { *(.rodata* .srodata*) } > FLASH
    .data : ALIGN(8) { __data_start = .; *(.data* .sdata*) . = ALIGN(8); } > RAM AT > FLASH
    .tdata : { __tls_base = .; *(.tdata*) } > RAM AT > FLASH
    .tbss : { __bss_start = .; *(.tbss*) } > RAM
    .bss : { . += SIZEOF(.tbss); *(.sbss* .bss*) . = ALIGN(8); __heap_start = .; } > RAM
    /DISCARD/ : { *(.eh_frame) }
    __global_pointer$ = __data_start + 0x800;
    __data_source = LOADADDR(.data);
    __data_size = __bss_start - __data_start;
    __bss_size = __heap_start - __bss_start;
    __stack = ORIGIN(RAM) + LENGTH(RAM);
    __heap_end = __stack - 1M;
}
