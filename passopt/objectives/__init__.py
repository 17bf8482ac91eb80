"""The objectives. Each is a cost, what it accepts, and its levers."""
