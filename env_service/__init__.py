"""The gRPC services, their client, and the Gymnasium environment."""
