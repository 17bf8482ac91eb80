import pytest

# `scramble` is worth inlining only once `rounds` is known to be 0, and by then lld's inliner is done.
LATE_GAIN = {
    b"static unsigned spread": b"static unsigned last; __attribute__((weak)) unsigned spread",
    b"ends[1] - ends[0]": b"last - ends[0]",
    b"{x, x};": b"{last = x};",
    b"__attribute__((noinline)) unsigned scramble": b"unsigned scramble",
    b"return scramble(": b"return scramble(y, spread(ends)) + scramble(",
}


@pytest.fixture
def project(new_project):
    """A project whose `spread` cannot be inlined before the link, so that what follows from that is left to passopt."""
    made = new_project()
    for old, new in LATE_GAIN.items():
        made.write("mix.c", made.read("mix.c").replace(old, new))
    return made
