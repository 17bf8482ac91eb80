"""The environment servers of a run: finding them, sharing out jobs, and checking their replies."""
