"""The policy: what it sees, the actions that it chooses from, and its network."""
