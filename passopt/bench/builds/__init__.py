"""Real programs, linked by clang, by gcc and through `passopt cc`."""
