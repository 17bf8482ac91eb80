"""Training a portfolio: double oracle with DQN best responses, and a Q-function for each family."""
