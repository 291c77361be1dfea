"""Errors, files, hardware, seeding, progress and strings. Imports no JAX."""
