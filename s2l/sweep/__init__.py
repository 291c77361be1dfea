"""Trains the runs that a workspace lacks, on local worker processes or on Slurm."""
