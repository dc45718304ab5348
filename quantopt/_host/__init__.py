"""Runs a function whose weights lie in host memory, and fetches each for each use."""
