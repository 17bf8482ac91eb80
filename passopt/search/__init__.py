"""The search: it measures candidates within a budget, repairs them, and keeps the best."""
