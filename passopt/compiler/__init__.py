"""The user's compiler: what a command asks of it, and what it writes."""
