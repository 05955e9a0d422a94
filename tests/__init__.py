import os

# Set before NumPy loads. Its idle threads would spin on the cores that other tests are running on.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
