"""Codecs, rules and the kernels that fuse them, on single arrays. Nothing here imports Optax."""
