"""The adapters where the other libraries are not installed."""

import pytest

from .conftest import python


@pytest.mark.parametrize("name", ["autograd", "jax", "onnx", "torch"])
def test_a_missing_library_names_its_extra(name):
    script = f"""
import sys
sys.modules["{name}"] = None
try:
    import opdeck.compat.{name}
except ModuleNotFoundError as error:
    print(error)
"""
    assert f"install opdeck's extra {name}" in python("-c", script)


def test_the_chainer_functions_and_the_brainstorm_handler_need_neither_library():
    script = """
import sys
sys.modules["chainer"] = sys.modules["brainstorm"] = None
from opdeck.compat import brainstorm, chainer
handler = brainstorm.Handler(seed=0)
x = handler.create_from_numpy([[[-1, 2, -3]]])
handler.inplace_act_func["rel"](x)
print(chainer.max_pooling_nd(x, 2).tolist())
"""
    assert python("-c", script) == "[[[2.0, 0.0]]]"
