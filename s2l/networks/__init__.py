"""The Flax networks of a single learner."""
