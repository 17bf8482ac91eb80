"""passopt: a learned LLVM pass order for each function."""

__version__ = "0.1.0"
