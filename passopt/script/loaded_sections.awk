# Keeps what llvm-readobj prints of the code, the data, their symbols and their relocations.
# Debug information names folders, and the numbers in private labels depend on how passes are run.
/^  Section [{]/ { heading = 1 }
heading && /^    Name: / {
    heading = 0
    wanted = $2 !~ /^[.](rela?[.])?(debug_|(comment|strtab|symtab|llvm_addrsig)$)/ && NF > 2
}
# In WebAssembly, only custom sections have names.
heading && /^    Type: / {
    heading = 0
    wanted = $2 != "CUSTOM"
}
wanted && !heading && !/^    Offset: / {
    if (/^ *Name: /) sub(/ [(][0-9]+[)]$/, "")
    if (/^ *(Name|Section|Symbol): .*[.]L/) sub(/[.]L[^ ]*/, ".L")
    print
}
