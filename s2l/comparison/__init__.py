"""Paired statistics on result files and on the arms of a study."""
