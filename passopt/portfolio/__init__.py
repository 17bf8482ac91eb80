"""Several policies that act as one, and the game that weighs them. `ppo.portfolio` trains them."""
