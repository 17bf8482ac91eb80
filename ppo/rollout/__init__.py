"""Playing episodes: the worker threads, how they act, and the trajectories that they deliver."""
