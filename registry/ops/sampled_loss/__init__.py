"""Losses that score each item against only a few rows of a large table."""
