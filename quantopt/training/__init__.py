"""What wraps an optimizer, or a whole training step."""
