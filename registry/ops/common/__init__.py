"""What the families' declarations and references share: checks and geometry."""
