"""Run records, their provenance, and the workspace that stores them. Imports no JAX."""
