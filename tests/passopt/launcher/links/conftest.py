import pytest


@pytest.fixture
def project(new_project):
    """A project whose `spread` cannot be inlined before the link, so that what follows from that is left to passopt."""
    made = new_project()
    made.write("mix.c", made.read("mix.c").replace(b"static unsigned spread", b"__attribute__((weak)) unsigned spread"))
    return made
