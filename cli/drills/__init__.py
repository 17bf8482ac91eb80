"""Fault drills and load measurements. Each runs the real commands, in a scratch folder and on loopback."""
