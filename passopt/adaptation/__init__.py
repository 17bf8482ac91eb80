"""Fitting a policy to one project: the parts that compile and measure. `ppo.adaptation` has those that learn."""
