"""Stubs that scripts/generate-stubs writes from proto/passopt/v1."""
