"""What the families share on the way from an op to its primitives."""
