"""Adapters for envpool and Gymnasium environments."""
