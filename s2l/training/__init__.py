"""The training loop, a trainer per domain, checkpoints and drift probes: from a job to its record."""
