"""What the families' CPU primitives share."""
