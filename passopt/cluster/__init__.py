"""Running on a Ray cluster. Nothing outside this package and ppo/stations.py needs Ray."""
