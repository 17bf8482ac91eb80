"""The subjects of `passopt bench` that train."""
