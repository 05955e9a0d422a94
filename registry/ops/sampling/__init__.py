"""Ops that interpolate a map at given points."""
