"""ONNX models on opdeck's kernels.

`Evaluator(model)` optimises a model and runs it. `OPERATORS` serves one node at a time, in
`onnx.reference.ReferenceEvaluator(model, new_ops=OPERATORS)`.
"""

from .._extras import needing

with needing("onnx"):
    import onnx.reference  # noqa: F401

# Each of these modules adds its operators to OPERATORS.
from . import (  # noqa: F401
    _activations,
    _arithmetic,
    _boxes,
    _normalisation,
    _products,
    _sampling,
    _sequences,
    _windows,
)
from ._evaluator import Evaluator
from ._operator import OPERATORS

__all__ = ["OPERATORS", "Evaluator"]
