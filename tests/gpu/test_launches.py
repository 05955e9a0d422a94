"""What each op's call costs the host on a GPU: its launches, and its waits.

A kernel that can be traced neither waits nor calls CuPy, since a placeholder has no values. A check
of values adds one launch and one wait.
"""

import numpy as np
import pytest

from opdeck import registry
from opdeck.core.abstract_eval import abstract_eval
from opdeck.core.backend import backends
from opdeck.gpu.replay import trace_of
from opdeck.testing.cases import in_dtype, samples_of
from opdeck.testing.emulator.launcher import Launcher

from ..conftest import BUILT_IN

OPS = [name for name in registry.names() if name.removesuffix("_backward") in BUILT_IN]
# The launches, products and clearings of the first sample, and the most for any. Other ops take 1.
LAUNCHES = {
    "adaptive_average_pool": (2, 4),
    "adaptive_average_pool_backward": (2, 4),
    "arctan2_backward": (2, 4),
    "attention": (3, 3),
    "attention_backward": (9, 9),
    "average_pool": (1, 2),
    "average_pool_backward": (1, 2),
    "batch_norm": (1, 3),
    "batch_norm_backward": (1, 3),
    "batch_renorm": (1, 3),
    "batch_renorm_backward": (1, 3),
    "conv": (3, 3),
    "conv_backward": (7, 7),
    "conv_transpose": (3, 3),
    "conv_transpose_backward": (7, 7),
    "coo_matmul": (4, 6),
    "coo_matmul_backward": (5, 7),
    "ctc_greedy_decode": (2, 2),
    "ctc_loss": (3, 4),
    "ctc_loss_backward": (5, 6),
    "deform_conv": (4, 6),
    "deform_conv_backward": (11, 15),
    "deformable_attention": (2, 2),
    "deformable_attention_backward": (7, 7),
    "divide_backward": (2, 4),
    "embedding_backward": (4, 6),
    "fused_conv": (4, 4),
    "fused_conv_backward": (12, 12),  # It works the sums out again.
    "grid_sample_backward": (5, 6),
    "group_norm": (1, 3),
    "group_norm_backward": (2, 4),
    "hierarchical_softmax": (2, 2),
    "layer_norm_backward": (4, 4),
    "lerp_backward": (3, 5),
    "linear": (2, 2),
    "linear_backward": (4, 5),
    "local_response_norm_backward": (1, 2),
    "lstm": (13, 13),  # Each of its three steps takes two.
    "lstm_backward": (26, 26),
    "matmul": (1, 8),
    "matmul_backward": (2, 6),
    "max_pool": (1, 2),
    "max_unpool": (2, 3),
    "maximum_backward": (2, 4),
    "minimum_backward": (2, 4),
    "multiscale_roi_align": (1, 2),
    "multiscale_roi_align_backward": (2, 8),
    "negative_sampling": (2, 2),
    "negative_sampling_backward": (6, 7),
    "power_backward": (2, 4),
    "resize": (2, 4),
    "resize_backward": (2, 4),
    "rms_norm_backward": (3, 3),
    "roi_align_rotated_backward": (6, 6),
    "roi_average_align_backward": (2, 2),
    "roi_average_pool_backward": (2, 2),
    "roi_max_align_backward": (2, 2),
    "roi_max_pool_backward": (2, 2),
    "softmax_cross_entropy": (2, 3),
    "softmax_cross_entropy_backward": (2, 3),
    "unpool": (1, 2),
    "unpool_backward": (1, 2),
}
# These hand their kernels a table of pointers, or wait for a size.
NOT_TRACED = {
    "hierarchical_softmax_backward": 7,
    "nms": 3,
    "pad_sequence": 2,
    "pad_sequence_backward": 2,
    "soft_nms": 2,
    "transpose_sequence": 2,
    "transpose_sequence_backward": 2,
}


def float32_samples(name, rng):
    definition = registry.get(name)._definition
    return [in_dtype(definition, sample, np.float32) for sample in samples_of(definition, rng)]


def traced(name, sample):
    definition, options = registry.get(name)._definition, dict(sample)
    call = abstract_eval(definition, definition.bind_arrays((), options), options)
    kernel = backends.find("cupy")._kernels[definition.qualified_name].kernel
    return trace_of(kernel, call.kernel_specs(), call.kernel_outputs, call.kernel_options)


@pytest.mark.parametrize("name", [name for name in OPS if name not in NOT_TRACED])
def test_a_call_is_a_few_launches_and_no_wait(name, rng):
    first, *others = (traced(name, sample) for sample in float32_samples(name, rng))
    usual, most = LAUNCHES.get(name, (1, 1))
    assert len(first.steps) <= usual
    # An odd call, such as one with a dozen broadcast axes, may need one of CuPy's functions.
    counts = [len(trace.steps) for trace in others if trace]
    assert len(counts) >= 0.75 * len(others)
    assert max(counts) <= most


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("name", NOT_TRACED)
def test_a_call_that_is_not_traced_is_a_few_launches(name, rng, monkeypatch):
    sample, launches, run = float32_samples(name, rng)[0], [], Launcher.__call__

    def count(launcher, launch):
        launches.extend([launch.name] * (launcher._order == 0))
        run(launcher, launch)

    monkeypatch.setattr(Launcher, "__call__", count)
    registry.get(name, backend="cuda-emulated")(**sample)
    assert traced(name, sample) is None
    assert 0 < len(launches) <= NOT_TRACED[name]
