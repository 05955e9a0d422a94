"""Normalisation over groups of channels, the batch, the last axes, and neighbouring channels."""
