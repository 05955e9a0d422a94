"""Other libraries' conventions, as thin adapters over the registry.

Each of `torch`, `autograd`, `jax`, `onnx`, `chainer` and `brainstorm` is imported by itself, and
its `__all__` lists its public names.
"""
