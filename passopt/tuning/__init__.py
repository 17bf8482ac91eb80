"""`passopt tune`: workloads, profilers, timing, and the search that they steer."""
