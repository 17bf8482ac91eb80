"""The benchmarks of `passopt tune`: what it gains, and what a candidate costs."""

# The policy; that with a quarter of the candidates; random search; and the policy on a build with PGO and LTO.
TUNINGS = POLICY, QUARTER, RANDOM, ON_PGO = ("policy", "quarter", "random", "on-pgo")
