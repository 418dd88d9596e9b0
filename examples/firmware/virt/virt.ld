/*
 * QEMU's RISC-V `virt` board, whose loader fills flash and zeroed RAM.
 *
 * defmt numbers its strings by addresses near zero, and code reaches only 2 GiB each way. From
 * flash it reaches both those and RAM.
 */
ENTRY(_start)

MEMORY {
    FLASH : ORIGIN = 0x20000000, LENGTH = 16M
    RAM : ORIGIN = 0x80000000, LENGTH = 64M
}

SECTIONS {
    .text : { KEEP(*(.text.start)) *(.text .text.*) } > FLASH
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) } > FLASH
    /* The stack comes first, so that an overflow faults. */
    .stack (NOLOAD) : { . += 256K; _stack_top = .; } > RAM
    .data : { *(.data .data.* .sdata .sdata.*) } > RAM
    .bss : { *(.bss .bss.* .sbss .sbss.*) } > RAM
    /DISCARD/ : { *(.eh_frame) }
}
