"""Run configs, their presets and tasks, and the identity of the training code. Imports no JAX."""
