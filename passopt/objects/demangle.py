"""C++ and Rust symbols, as their programmers wrote them."""

import pycxxfilt


def demangle(name: str) -> str:
    """Return the readable form of a symbol, or `name` itself if it is not mangled."""
    if not name.startswith(("_Z", "_R")):  # or a C function named i would come back as int
        return name
    try:
        return pycxxfilt.demangle(name) or name
    except ValueError:
        return name
