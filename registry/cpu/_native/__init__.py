"""The compiled modules: `machine`, and `<family>_<build>_<dtype>` for each family in pyx/."""
