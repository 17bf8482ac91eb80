"""Running on a Ray cluster. Nothing outside this package, ppo/station.py and ppo/stations.py needs Ray."""
