"""The Kron optimiser and its linear algebra."""
