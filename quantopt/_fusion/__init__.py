"""All that leans on JAX's internals to fuse a step. ``docs/architecture.md`` has the outline."""
