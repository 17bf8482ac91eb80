"""Lever programs: small, seeded and free of undefined behaviour, with code that invites each lever to go wrong."""
