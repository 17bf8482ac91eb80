"""The learners beside PPO, a file each."""
