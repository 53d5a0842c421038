/* The build defines code_start and data_start. Nothing clears the data, so no variable may rely
 * on a first value. */
ENTRY(reset)
SECTIONS
{
    .text code_start : { KEEP(*(.vectors)) *(.text*) *(.rodata*) . = ALIGN(4); }
    .bss data_start (NOLOAD) : { *(.bss*) . = ALIGN(8) + 0x800; stack_top = .; }
    .data : { *(.data*) }
    /DISCARD/ : { *(.ARM.*) *(.comment) }
}
ASSERT(SIZEOF(.data) == 0, "a variable has a first value")
