"""Convolution and its transpose, their columns, and the ops that stand in for parts of one."""
