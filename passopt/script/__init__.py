"""Shell scripts that build a plan's object with clang and LLVM's own tools, where there is no passopt."""
