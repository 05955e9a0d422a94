"""Forking a process that uses PyTorch's threads or opdeck's. A child that hangs prints nothing."""

import pytest

from ..conftest import needs_threads, python

TORCH = "import torch; torch.set_num_threads(2); total = (torch.ones(10**6).exp() > 2).sum().item()"
OPDECK = "import opdeck; opdeck.set_num_threads(2); total = opdeck.ops.relu(np.ones(10**6)).sum()"

FORK = """
import os, signal
import numpy as np
{parent}
if os.fork() == 0:
    signal.alarm(60)
    {child}
    print(int(total), flush=True)
    os._exit(0)
os.wait()
"""


@needs_threads
@pytest.mark.parametrize(
    ("parent", "child"),
    [(TORCH, OPDECK), (f"import torch; {OPDECK}", TORCH)],
    ids=["opdeck after PyTorch", "PyTorch after opdeck"],
)
def test_one_library_runs_in_a_child_forked_after_the_other_used_threads(parent, child):
    assert python("-W", "ignore", "-c", FORK.format(parent=parent, child=child)) == "1000000"
