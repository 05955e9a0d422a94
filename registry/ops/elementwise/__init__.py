"""Activations, special functions, arithmetic and dropout, element by element."""
