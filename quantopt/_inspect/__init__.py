"""Looks at optimizers and their states: explains, counts, decodes, edits, checks and places."""
