"""Interleaves a traced update with the backward pass that gives its gradients."""
