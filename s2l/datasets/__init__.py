"""Minari datasets for offline control, and the policies that collect the local ones."""
