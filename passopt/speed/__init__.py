"""The speed objective: workloads, profilers, and the search behind `passopt tune`."""
