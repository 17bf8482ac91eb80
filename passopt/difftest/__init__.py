"""Differential testing: an optimised program must print what its baseline prints."""
