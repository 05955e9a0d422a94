"""The CPU's primitives for the ops that interpolate a map at given points."""
