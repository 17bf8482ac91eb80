"""The levers. Each is one kind of decision in a plan."""
