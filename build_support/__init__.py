"""What setup.py builds the CPU kernels with."""
