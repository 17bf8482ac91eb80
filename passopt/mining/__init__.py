"""Searching a corpus at length, for actions and for examples that a first policy is cloned from."""
