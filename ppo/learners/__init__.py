"""The learning algorithms, and the curiosity bonus."""
