"""Running on a Ray cluster. Nothing outside this package and ppo/servers/ray_pool.py needs Ray."""
