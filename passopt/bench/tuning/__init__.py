"""The benchmarks of `passopt tune`: what it gains, and what a candidate costs."""

# Plans made with no workload; the policy; that on a build with PGO and LTO; with a quarter of the candidates; and
# random search. They are measured in this order.
TUNINGS = NO_WORKLOAD, POLICY, ON_PGO, QUARTER, RANDOM = ("no-workload", "policy", "on-pgo", "quarter", "random")
