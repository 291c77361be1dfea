"""`s2l benchmark`: checks this machine's updates and resuming, and measures its training speed."""
