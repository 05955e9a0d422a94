"""What only the real CuPy can show. These tests are skipped where there is no GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdeck
from opdeck import ops, registry
from opdeck.core.arrays import require_gpu
from opdeck.core.tree import leaves
from opdeck.testing import check
from opdeck.testing.cases import fresh, in_dtype, map_arrays, samples_of

from ..conftest import BUILT_IN

try:
    require_gpu()
except opdeck.DispatchError as error:
    pytest.skip(str(error), allow_module_level=True)

import cupy

OPS = [name for name in registry.names() if name.removesuffix("_backward") in BUILT_IN]
PRODUCTS = ("attention", "conv", "conv_transpose", "fused_conv", "linear", "lstm", "matmul")
WITH_CUBLAS = [name for name in OPS if name.removesuffix("_backward") in PRODUCTS]
NOT_CAPTURED = ["nms", "soft_nms", "hierarchical_softmax_backward", *WITH_CUBLAS]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_kernels_conform(name):
    assert check(name, "cupy").declined == 0


@pytest.mark.parametrize("name", [name for name in OPS if name not in NOT_CAPTURED])
def test_a_captured_call_gives_the_bits_of_a_direct_one(name, rng):
    op = registry.get(name)
    definition = op._definition
    sample = in_dtype(definition, samples_of(definition, rng)[0], np.float32)

    def placed():
        return map_arrays(definition, fresh(definition, sample), lambda _, a: cupy.asarray(a))

    def call(arguments):
        return leaves([op(**arguments), [arguments.get(name) for name in definition.mutates]])

    with cupy.cuda.Stream(non_blocking=True) as stream, registry.unchecked():
        expected, arguments = call(placed()), placed()
        stream.begin_capture()
        try:
            results = call(arguments)
        finally:
            graph = stream.end_capture()
        graph.launch()
        assert [a.get().tobytes() for a in results] == [a.get().tobytes() for a in expected]


def test_a_checked_call_says_how_it_can_be_captured():
    ids, weight = cupy.zeros(2, int), cupy.ones((2, 2))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(opdeck.DispatchError, match="unchecked"):
            ops.embedding(ids, weight)
        stream.end_capture()


def test_a_call_with_no_values_to_check_can_be_captured():
    logits = cupy.zeros((1, 2))
    ops.softmax_cross_entropy(logits, logits + 0.5)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        loss = ops.softmax_cross_entropy(logits, logits + 0.5)
        stream.end_capture().launch()
        assert loss.item() == pytest.approx(np.log(2))


def test_a_bad_index_is_named_in_a_repeated_call_and_changes_nothing():
    weight, out = cupy.arange(3.0)[:, None], cupy.full((2, 1), 7.0)

    def trial(bad):
        for _ in range(20):
            assert ops.embedding(cupy.array([2, 1]), weight).tolist() == [[2], [1]]
            for target in (None, out):
                with pytest.raises(IndexError, match=rf"ids\[1\] is {bad}"):
                    ops.embedding(cupy.array([0, bad]), weight, out=target)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(trial, (3, -9)))
    assert out.tolist() == [[7], [7]]


def test_a_repeated_call_takes_arrays_at_any_address(rng):
    values = rng.standard_normal(2 * 64 + 3, np.float32)
    memory = cupy.asarray(values)
    for start in (0, 0, 1, 2, 3):
        x = memory[start : start + 128].reshape(2, 64)
        assert_array_equal(ops.softmax(x).get(), ops.softmax(x.copy()).get())


def test_a_repeated_call_follows_an_option_that_varies():
    param, grad = cupy.zeros(4), cupy.ones(4)
    for rate in (1, 1, 1, 10, 1):
        ops.sgd(param, grad, lr=rate)
    assert param.tolist() == [-14] * 4


def test_a_misaligned_view_is_read():
    values = np.float32([-1, 2, 3])
    memory = cupy.asarray(np.append(np.uint8(0), values.view(np.uint8)))
    assert ops.relu(cupy.ndarray(3, np.float32, memory.data + 1)).tolist() == [0, 2, 3]


def test_numpy_scalars_go_to_the_card():
    x = cupy.asarray(np.float32([[2, 4]]))
    assert ops.divide(x, np.float32(2)).tolist() == [[1, 2]]
    _, pullback = ops.softmax_cross_entropy.vjp(x, [0])
    assert pullback(np.float32(2))[0].tolist() == (2 * pullback(1.0)[0]).tolist()


def test_lists_go_to_the_card_of_a_dask_array():
    da = pytest.importorskip("dask.array")
    x = da.from_array(cupy.ones((2, 1, 4, 4)), (1, 1, 4, 4), asarray=False, name=False)
    y = ops.roi_average_align(x, [[0, 0, 2, 2]] * 2, [1, 0], output_size=1)
    assert y.compute().ravel().tolist() == [1, 1]
    assert ops.divide(x[:, 0, 0], [[2], [4]]).compute()[:, 0].tolist() == [0.5, 0.25]


def test_slices_of_one_tensor_are_seen_to_overlap(torch):
    t = torch.arange(10**6, dtype=torch.float32, device="cuda")
    ops.relu(t[:-1], out=t[1:])
    assert torch.equal(t[1:], torch.arange(10**6 - 1, device="cuda"))
    with pytest.raises(ValueError, match="m and v share memory"):
        ops.adam(t[:8], t[8:16], t[16:24], t[20:28], step=1)


def test_pytorch_waits_for_what_another_stream_writes_to_its_tensor(torch):
    x, out = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    ops.relu(x)
    with cupy.cuda.Stream(non_blocking=True) as ours:
        with torch.cuda.stream(torch.cuda.ExternalStream(ours.ptr)):
            torch.cuda._sleep(10**8)
        ops.relu(x, out=out)
    assert out.tolist() == [1] * 8


def test_a_wrapped_op_runs_in_pytorchs_stream(torch):
    from opdeck.compat.torch import wrap

    relu, x = wrap(ops.relu), torch.zeros(8, device="cuda")
    relu(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert relu(x.add_(1)).tolist() == [1] * 8


def test_accelerate_gives_torchvisions_results_with_deterministic_algorithms(torch):
    vision = pytest.importorskip("torchvision").ops
    from opdeck.compat.torch import accelerate

    torch.manual_seed(0)
    x, weight, offset, corners, scores, rotated = (
        torch.rand(shape, dtype=torch.float64, device="cuda")
        for shape in ((1, 4, 9, 9), (4, 4, 1, 1), (1, 2, 9, 9), (30, 2), (30,), (6, 5))
    )
    boxes = torch.cat([5 * corners, 5 * corners + 3], 1)

    def run():
        kept = vision.nms(boxes, scores, 0.5)
        deformed = vision.deform_conv2d(x.requires_grad_(), offset, weight)
        y = vision.roi_align(deformed, [boxes[kept]], 2, sampling_ratio=2)
        (dx,) = torch.autograd.grad(y.square().sum(), x)
        return kept, y, dx, vision.box_iou(rotated[:3] + 1, rotated[3:] + 1, fmt="cxcywhr")

    theirs = run()
    torch.use_deterministic_algorithms(True)  # torchvision's `deform_conv2d` would refuse.
    try:
        with accelerate():
            ours, again = run(), run()
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(ours, theirs, check_stride=True)
    assert all(map(torch.equal, ours, again))
