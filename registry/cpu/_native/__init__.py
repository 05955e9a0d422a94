"""The compiled modules: `opdeck_runtime`, and a library `kernels_<build>_<dtype>` of each kind."""
