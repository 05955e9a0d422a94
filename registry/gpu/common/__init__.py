"""What the families' GPU primitives share. Arrays are CuPy's, or under the emulator NumPy's."""
