"""opdeck.compat.torch, beside PyTorch and torchvision."""

import copy
import inspect
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from torch.testing import assert_close

import opdeck
from opdeck import registry
from opdeck._reserved import RESERVED_OPS
from opdeck.compat import torch as compat
from opdeck.compat.torch._tensors import torch_stream
from opdeck.core.tree import leaves, map_leaves
from opdeck.ops.samples.roi import random_boxes
from opdeck.testing.cases import samples_of

from ..conftest import BUILT_IN, NAMESAKE, python
from ..gpu.fake_cupy import fake_cupy
from .conftest import region_arrays

pytestmark = pytest.mark.filterwarnings("ignore:::torch")


def first_sample(op):
    """Return an op's first sample as arrays, and as tensors that want every gradient there is."""
    definition = op._definition
    sample = next(iter(samples_of(definition, np.random.default_rng(0))))
    wrt = definition.gradient.wrt if definition.gradient else ()

    def convert(name):
        return map_leaves(
            lambda a: (
                torch.tensor(a)
                .clone(memory_format=torch.contiguous_format)
                .requires_grad_(name in wrt)
                if isinstance(a, np.ndarray)
                else a
            ),
            sample[name],
        )

    return sample, sample | {name: convert(name) for name in definition.arrays if name in sample}


# wrap


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_wrapped_op_has_the_ops_result_state_and_gradients(name):
    op = registry.get(name)
    arrays, tensors = first_sample(op)
    gradient, result = op._definition.gradient, compat.wrap(op)(**tensors)
    expected, pullback = op.vjp(**arrays) if gradient else (op(**arrays), None)
    assert type(result) is (torch.Tensor if isinstance(expected, np.ndarray) else type(expected))
    ours, theirs = [result], [expected]
    for state in op._definition.mutates:
        ours, theirs = [*ours, tensors.get(state)], [*theirs, arrays.get(state)]
    if gradient:
        floating = [y for y in leaves(result) if y.is_floating_point()]
        torch.autograd.backward(floating, [y.detach() for y in floating])
        theirs.append(pullback(*(expected if isinstance(expected, tuple) else [expected])))
        ours.append([map_leaves(lambda t: t.grad, tensors.get(key)) for key in gradient.wrt])
    for tensor, array in zip(leaves(ours), leaves(theirs), strict=True):
        np.testing.assert_array_equal(tensor.detach().numpy(), array, strict=True)


@pytest.mark.parametrize("name", BUILT_IN)
def test_opcheck_passes(name):
    op = registry.get(name)
    arguments = compat.wrap(op).flatten(**first_sample(op)[1])
    library = torch.ops.opdeck if name in RESERVED_OPS else torch.ops.opdeck_ops
    for suffix in ("", "_") if op._definition.mutates else ("",):
        report = torch.library.opcheck(getattr(library, name + suffix).default, arguments)
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_gradcheck_passes(name):
    op = registry.get(name)
    gradient, (_, tensors) = op._definition.gradient, first_sample(op)
    if gradient is None or gradient.surrogate:
        pytest.skip("it has no true gradient")
    wanted = {key: tensors[key] for key in gradient.wrt if key in tensors}

    def function(*values):
        rest = iter(values)
        changed = {key: map_leaves(lambda _: next(rest), nest) for key, nest in wanted.items()}
        state = {key: tensors[key].clone() for key in op._definition.mutates}
        return tuple(leaves(compat.wrap(op)(**tensors | changed | state)))

    torch.manual_seed(0)
    assert torch.autograd.gradcheck(function, leaves(list(wanted.values())), fast_mode=True)


def test_a_channels_last_tensor_stays_so_also_when_traced():
    x = torch.arange(120.0).reshape(1, 4, 5, 6).to(memory_format=torch.channels_last)
    pool, options = compat.wrap("max_pool"), {"kernel_size": 2, "return_indices": True}
    assert all(y.is_contiguous(memory_format=torch.channels_last) for y in pool(x, **options))
    torch.library.opcheck(torch.ops.opdeck.max_pool, pool.flatten(x.requires_grad_(), **options))


def test_a_plugins_op_is_wrapped_without_copies(catalogues):
    seen = {}

    @opdeck.op(outputs=lambda x: x)
    def cube(x, *, factors=(1,)):
        return factors[0] * x**3

    @cube.backward(wrt="x")
    def cube_backward(dy, x, *, factors):
        return 3 * factors[0] * x * x * dy

    @opdeck.Backend("watched", device="cpu", api=1).kernel("cube")
    def kernel(x, *, out, factors):
        seen.update(x=x.ctypes.data, out=out.ctypes.data)
        out[...] = factors[0] * x**3

    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with registry.prefer("watched"):
        y = compat.wrap(cube)(x, factors=(np.int8(2),))
    y.sum().backward()
    assert seen == {"x": x.data_ptr(), "out": y.data_ptr()}
    assert (y.tolist(), x.grad.tolist()) == ([2, 16], [6, 24])


def test_bfloat16_crosses_in_both_directions_without_copies(catalogues):
    seen = {}

    @opdeck.Backend("watched", device="cpu", api=2).kernel("relu")
    def kernel(x, *, out):
        seen.update(x=x.ctypes.data, out=out.ctypes.data, dtype=x.dtype.name)
        out[...] = np.maximum(x, 0)

    x = torch.tensor([-1.5, 2.0**100], dtype=torch.bfloat16, requires_grad=True)
    with registry.prefer("reference"), registry.prefer("watched"):
        y = compat.wrap("relu")(x)
        y.backward(torch.full_like(y, 3))
    assert seen == {"x": x.data_ptr(), "out": y.data_ptr(), "dtype": "bfloat16"}
    assert (y.dtype, y.tolist(), x.grad.tolist()) == (torch.bfloat16, [0, 2.0**100], [0, 3])


def test_bfloat16_is_traced_and_updated_in_place():
    x = torch.arange(24, dtype=torch.bfloat16).reshape(2, 3, 4).transpose(1, 2)
    with registry.prefer("reference"):
        arguments = compat.wrap("average_pool").flatten(x.clone().requires_grad_(), kernel_size=2)
        report = torch.library.opcheck(torch.ops.opdeck.average_pool, arguments)
        compat.wrap("sgd")(x, x.clone(), lr=1.0)
    assert set(report.values()) == {"SUCCESS"}
    assert not x.any()


def test_bfloat16_without_ml_dtypes_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(ModuleNotFoundError, match=r"ml_dtypes.*install opdeck's extra bfloat16"):
        compat.wrap("relu")(torch.ones(3, dtype=torch.bfloat16))


def test_a_later_built_in_op_leaves_its_plain_name_to_a_plugins(later_op, install):
    built_in, x = compat.wrap(later_op), torch.ones(1, requires_grad=True)
    assert not hasattr(torch.ops.opdeck, "enlarge")
    install("namesake", NAMESAKE, ops=["enlarge"])
    for wrapped, namespace, factor in [
        (compat.wrap("enlarge"), torch.ops.opdeck, 2),
        (built_in, torch.ops.opdeck_ops, 3),
    ]:
        (y,) = namespace.enlarge(*wrapped.flatten(x))
        assert y.item() == wrapped(x).item() == torch.autograd.grad(y, x)[0].item() == factor


def test_a_pinned_op_stays_pinned(monkeypatch):
    monkeypatch.setattr("opdeck.cpu.pooling.kernels", None)
    pool = compat.wrap(registry.get("average_pool", backend="reference"))
    assert pool(torch.arange(4.0)[None, None], kernel_size=2).tolist() == [[[0.5, 2.5]]]


def test_a_compiled_model_can_call_it():
    pool = compat.wrap("max_pool")
    x = torch.arange(4.0)[None, None].requires_grad_()
    torch.compile(lambda x: pool(2 * x, kernel_size=2).sum(), backend="aot_eager")(x).backward()
    assert x.grad.tolist() == [[[0, 2, 0, 2]]]


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((1, 1, 2)), {}, "got a ndarray, but takes tensors"),
        ([[[1.0]]], {}, "got no tensor"),
        (torch.ones(1, 1, 2, dtype=torch.float8_e4m3fn), {}, "a tensor has dtype float8_e4m3fn"),
        (torch.ones(1, 1, 2), {"stride": print}, ".* cannot pass through PyTorch"),
        (torch.ones(1, 1, 2), {"size": 2}, "there is no option size"),
    ],
)
def test_bad_arguments_are_refused(x, options, message):
    with pytest.raises(TypeError, match=f"^max_pool: {message}"):
        compat.wrap("max_pool")(x, kernel_size=1, **options)


# torchvision's functions


@pytest.mark.parametrize("name", sorted(set(compat.__all__) & set(torchvision.ops.__all__)))
def test_the_arguments_are_torchvisions(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(module, name)).parameters.values()
        ]
        for module in (compat, torchvision.ops)
    )
    assert ours == theirs


@pytest.mark.parametrize("form", ["rows", "list", "list with a gap", "no rows"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("roi_align", [(2, 4), 0.5]), ("roi_align", [3, 0.5, 2, True]), ("roi_pool", [[2, 4], 0.5])],
)
def test_regions_match_torchvisions(rng, name, arguments, form):
    x, corners, images = map(torch.from_numpy, region_arrays(rng, np.float64))
    boxes = {
        "rows": torch.column_stack([images, corners]),
        "list": [corners[:5], corners[5:]],
        "list with a gap": [corners[:0], corners],
        "no rows": corners.new_empty(0, 5),
    }[form]
    x.requires_grad_()
    ours, theirs = (getattr(m, name)(x, boxes, *arguments) for m in (compat, torchvision.ops))
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y, x, theirs.detach()) for y in (ours, theirs)))


def test_an_empty_list_is_no_boxes():
    assert compat.roi_align(torch.ones(2, 3, 4, 4), [], 2).shape == (0, 3, 2, 2)


@pytest.mark.parametrize(
    ("boxes", "error", "message"),
    [
        (torch.ones(3, 4), ValueError, r"boxes has shape \(3, 4\), but must be \(K, 5\)"),
        ([torch.ones(3, 5)], ValueError, r"boxes\[0\] has shape \(3, 5\)"),
        (torch.tensor([[2.0, 0, 0, 1, 1]]), IndexError, r"batch_indices\[0\] is 2"),
        (torch.tensor([[torch.nan, 0, 0, 1, 1]]), IndexError, r"batch_indices\[0\] is -1"),
    ],
)
def test_bad_boxes_are_refused(boxes, error, message):
    with pytest.raises(error, match=message):
        compat.roi_align(torch.ones(2, 1, 4, 4), boxes, 2)


@pytest.mark.parametrize("count", [0, 700])
def test_suppression_matches_torchvisions(rng, count):
    boxes = torch.from_numpy(random_boxes(rng, count, (10, 60), (100, 120)))
    scores = torch.from_numpy(rng.random(count, np.float32)).requires_grad_()
    classes = torch.from_numpy(rng.integers(0, 3, count))
    assert_close(*(m.nms(boxes, scores, 0.4) for m in (compat, torchvision.ops)))
    for groups in (classes, classes.float()):
        assert_close(
            *(m.batched_nms(boxes, scores, groups, 0.4) for m in (compat, torchvision.ops))
        )


@pytest.mark.parametrize("names", [["a", "b", "c"], ["b"]])
def test_the_pyramid_pooler_matches_torchvisions(rng, names):
    maps = {
        n: torch.from_numpy(rng.standard_normal((2, 3, s, s + 2)))
        for n, s in zip("abcd", (32, 16, 8, 4), strict=True)
    }
    boxes = [torch.from_numpy(random_boxes(rng, n, (8, 120), (120, 120))).double() for n in (20, 0)]
    poolers = (
        m.MultiScaleRoIAlign(names, (2, 3), -1, canonical_scale=64)
        for m in (compat, torchvision.ops)
    )
    assert_close(*(pooler(maps, boxes, [(125, 128), (120, 130)]) for pooler in poolers))


@pytest.mark.parametrize("sizes", [(4, 4), (4, 4, 4), (16, 8, 8)])
def test_the_pyramid_pooler_takes_maps_of_one_size_as_torchvisions_does(rng, sizes):
    levels = [torch.from_numpy(rng.standard_normal((1, 3, s, s))).requires_grad_() for s in sizes]
    maps = {str(n): level for n, level in enumerate(levels)}
    boxes = [torch.from_numpy(random_boxes(rng, 20, (8, 120), (128, 128))).double()]

    def result_and_gradients(module):
        y = module.MultiScaleRoIAlign(list(maps), 3, 2, canonical_scale=64)(
            maps, boxes, [(128, 128)]
        )
        return y, torch.autograd.grad(y.square().sum(), levels)

    assert_close(result_and_gradients(compat), result_and_gradients(torchvision.ops))


# A whole detector


@pytest.fixture(scope="module")
def detectors():
    """Mask R-CNN with seeded weights, on opdeck and on torchvision; and two images for it.

    It is in float64, so that no near tie between the scores of untrained heads falls differently.
    """
    torch.manual_seed(0)
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d
    )
    settings = {"num_classes": 3, "min_size": 128, "max_size": 160, "box_detections_per_img": 6}
    settings |= {"rpn_post_nms_top_n_test": 60, "box_batch_size_per_image": 16}

    def build(module):
        torch.manual_seed(1)
        poolers = {
            f"{head}_roi_pool": module.MultiScaleRoIAlign(list("0123"), size, 2, canonical_scale=64)
            for head, size in (("box", 7), ("mask", 14))
        }
        return detection.MaskRCNN(copy.deepcopy(backbone), **settings, **poolers).double()

    return build(compat), build(torchvision.ops), [*torch.rand(2, 3, 128, 160, dtype=torch.float64)]


def swap_functions(monkeypatch):
    monkeypatch.setattr("torchvision.ops.boxes.batched_nms", compat.batched_nms)
    monkeypatch.setattr("torchvision.models.detection.roi_heads.roi_align", compat.roi_align)


def test_mask_rcnn_finds_the_same_objects(detectors, monkeypatch):
    ours, theirs, images = detectors
    with torch.no_grad():
        expected = theirs.eval()(images)
        swap_functions(monkeypatch)
        assert_close(ours.eval()(images), expected)
    assert [len(found["masks"]) for found in expected] == [6, 6]


def test_mask_rcnn_has_the_same_gradients(detectors, monkeypatch):
    ours, theirs, images = detectors
    target = {
        "boxes": torch.tensor([[10, 20, 90, 100], [100, 8, 130, 50]], dtype=torch.float64),
        "labels": torch.tensor([1, 2]),
        "masks": torch.stack([images[0][0] > 0.5, images[0][1] > 0.5]).byte(),
    }

    def step(model):
        torch.manual_seed(2)
        losses = model.train()(images, [target, target])
        weights = [p for p in model.parameters() if p.requires_grad]
        return losses, torch.autograd.grad(sum(losses.values()), weights)

    expected = step(theirs)
    swap_functions(monkeypatch)
    assert_close(step(ours), expected)


@pytest.mark.parametrize("first", ["torch", "opdeck"])
def test_both_libraries_threads_work_in_turn_whichever_loads_openmp(first):
    script = f"""
import {first}, opdeck, torch
from opdeck.compat.torch import wrap
x = torch.rand(4, 32, 64, 64)
opdeck.set_num_threads(2), torch.set_num_threads(2)
pool, peer = wrap("max_pool"), torch.nn.functional.max_pool2d
print(all(pool(x + n, kernel_size=2).equal(peer(x + n, 2)) for n in range(50)))
"""
    assert python("-c", script) == "True"


def test_kernels_run_in_the_stream_of_the_tensors_card_on_any_pytorch(monkeypatch):
    cupy = fake_cupy()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    # Before 2.10, a stream has only this attribute to offer.
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=40 + device.index)
    )
    with torch_stream([SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1))]):
        assert (cupy.log, cupy.cuda.Device().id) == (["stream 41 on card 1"], 1)
