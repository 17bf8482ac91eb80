"""Plans: what they may hold, and how a unit is built from one."""
