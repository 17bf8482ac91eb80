"""The one path from a unit to its result, for infer, cc and the server."""
