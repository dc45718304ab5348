"""Configurations and saved states that come from other libraries."""
