"""Ops that interpolate a map at given points. Each has a module, with a class of its own."""
