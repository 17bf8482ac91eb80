"""LTO links with lld: the merged module is searched, and lld links the result in the place of its own object."""
