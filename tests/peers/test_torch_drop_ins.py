"""The functions with PyTorch's and torchvision's arguments, in eager mode and in graphs."""

import inspect
import io
import itertools
from types import SimpleNamespace

import pytest
import torch
import torchvision
from torch.export import Dim
from torch.nn import functional
from torch.testing import assert_close

from opdeck.compat import torch as fast

from .graphs import compiled, exported, normal

pytestmark = pytest.mark.filterwarnings(
    "ignore:::torch", "ignore:Default grid_sample", "error::torch.jit.TracerWarning"
)

THEIRS = SimpleNamespace(
    **vars(torchvision.ops), grid_sample=functional.grid_sample, interpolate=functional.interpolate
)


def boxes(count, seed=0):
    corners = 12 * torch.rand(count, 4, generator=torch.Generator().manual_seed(seed + count))
    return torch.cat([corners[:, :2], corners[:, :2] + corners[:, 2:] + 1], 1)


def call(name, module):
    """Return one of a module's functions, as a function of a map and of two images' boxes."""
    if name == "MultiScaleRoIAlign":
        pooler = module.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=8, canonical_level=1)
        return lambda x, p, q: pooler({"0": x, "1": x[..., ::2, ::2]}, [p, q], [(16, 16)])
    f = getattr(module, name)
    return {
        "roi_align": lambda x, p, q: f(x, [p, q], 2),
        "roi_pool": lambda x, p, q: f(x, [p, q], (2, 3)),
        "nms": lambda x, p, q: module.roi_align(x, [p[f(p, p[:, 0], 0.1)], q], 2),
        "batched_nms": lambda x, p, q: module.roi_pool(
            x, [q, p[f(p, p[:, 0], (p[:, 1] / 6).floor(), 0.1)]], 2
        ),
        "box_iou": lambda x, p, q: f(p, q) * x.mean(),
        "grid_sample": lambda x, p, q: f(
            x, p.view(1, -1, 2, 2).expand(2, -1, 2, 2) / 25, "bilinear", "zeros", False
        ),
        "interpolate": lambda x, p, q: f(x, (p.shape[0] + 1, 5), mode="bilinear"),
        "deform_conv2d": lambda x, p, q: f(x, x[:, :2], torch.ones(6, 2, 1, 1)),
    }[name]


def inputs(first, second):
    return normal((2, 4, 16, 16))[0].requires_grad_(), boxes(first), boxes(second, 1)


def with_gradient(function, arguments):
    y = function(*arguments)
    return y, torch.autograd.grad(y.float().sin().sum(), arguments[0])


def assert_near(ours, theirs):
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


NAMES = sorted(set(fast.__all__) & set(vars(THEIRS)))
each_function = pytest.mark.parametrize("name", NAMES)

# Graphs and transforms


@each_function
@pytest.mark.parametrize("trace", ["jit", "export", "compile"])
def test_a_graph_serves_other_numbers_of_boxes(name, trace):
    function, example = call(name, fast), inputs(5, 3)
    if trace == "jit":
        saved = io.BytesIO()
        torch.jit.save(torch.jit.trace(function, example, check_trace=False), saved)
        graph = torch.jit.load(io.BytesIO(saved.getvalue()))
    elif trace == "export":
        graph = exported(function, example, [None, {0: Dim("p")}, {0: Dim("q")}])
    else:
        graph = compiled(function, dynamic=True)
    for counts in [(3, 5), (9, 2), *[(1, 2), (2, 0)] * (trace != "compile")]:
        other = inputs(*counts)
        assert_near(with_gradient(graph, other), with_gradient(call(name, THEIRS), other))


@each_function
def test_mapped_gradients_are_theirs(name):
    x, p, q = inputs(4, 3)
    gradient = torch.func.grad(lambda x: call(name, fast)(x, p, q).sin().sum())
    expected = [with_gradient(call(name, THEIRS), (item, p, q))[1][0] for item in (x, 2 * x)]
    assert_near(torch.vmap(gradient)(torch.stack([x, 2 * x])), torch.stack(expected))


def test_torchscript_and_fx_take_every_function():
    def everything(x, p, q):
        kept = p[fast.nms(p, p[:, 0], 0.3)]
        rows = functional.pad(q[fast.batched_nms(q, q[:, 0], q[:, 1].long(), 0.3)], [1, 0])
        return (
            fast.roi_align(x, [kept, q], 2),
            fast.roi_pool(x, rows, (2, 3), 0.5),
            fast.box_iou(p, q),
            fast.grid_sample(x, x[..., :2]),
            fast.interpolate(x, [3, 5], mode="bicubic"),
            fast.interpolate(x, scale_factor=2.0),
            fast.interpolate(x, (3, 5)),
            fast.interpolate(x, scale_factor=(2.0, 0.5)),
            fast.deform_conv2d(x, x[:, :2], x[:, :, :1, :1]),
        )

    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(everything), saved)
    arguments = inputs(5, 3)
    for graph in torch.jit.load(io.BytesIO(saved.getvalue())), torch.fx.symbolic_trace(everything):
        results = graph(*arguments), everything(*arguments)
        assert_close(*((y, torch.autograd.grad(y[0].sum(), arguments[0])) for y in results))


def test_fx_takes_a_constant_first_argument():
    x, p, q = (t.detach() for t in inputs(5, 3))

    def rest(q, scores, maps):
        return (
            fast.roi_align(x, [p, q], 2),
            fast.roi_pool(x, [p, q], 2),
            fast.nms(p, scores, 0.3),
            fast.batched_nms(p, p[:, 0], scores.round(), 0.3),
            fast.box_iou(p, q),
            fast.grid_sample(x, maps[..., :2]),
            fast.interpolate(x, maps.shape[:2]),
            fast.deform_conv2d(x, maps[:, :2], maps[:, :, :1, :1]),
        )

    assert_close(torch.fx.symbolic_trace(rest)(q, p[:, 1], x), rest(q, p[:, 1], x))


@pytest.mark.parametrize("sizes", [[(16, 5), (7, 23)], [(7, 23), (16, 5)]])
def test_a_trace_copies_just_the_axes_that_a_scale_leaves_alone(sizes):
    example, other = normal(*[(1, 2, *size) for size in sizes])
    graph = torch.jit.trace(lambda x: fast.interpolate(x, None, 1.1, "bilinear"), example)
    assert_near(graph(other), THEIRS.interpolate(other, None, 1.1, "bilinear"))


def test_the_poolers_size_can_be_set_to_an_int():
    x, p, q = inputs(2, 1)
    pooler = fast.MultiScaleRoIAlign(["0"], 2, 2)
    pooler.output_size = 3
    assert pooler({"0": x}, [p, q], [(16, 16)]).shape == (3, 4, 3, 3)


def test_torchscript_takes_the_pooler():
    x, p, q = inputs(5, 3)
    arguments = {"0": x, "1": x[..., ::2, ::2], "2": x}, [p, q], [(32, 32), (30, 31)]
    ours, theirs = (
        m.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=1) for m in (fast, THEIRS)
    )
    assert_near(torch.jit.script(ours)(*arguments), theirs(*arguments))


def test_average_align_has_a_second_derivative():
    x, p, q = inputs(2, 1)
    x = x[:, :1].detach().double().requires_grad_()
    for name in "roi_align", "MultiScaleRoIAlign":
        function = call(name, fast)
        assert torch.autograd.gradgradcheck(
            lambda x, f=function: f(x, p, q) ** 2, x, fast_mode=True
        )


# Layouts, dtypes and errors


@each_function
def test_a_permuted_map_gives_their_strides(name):
    x, p, q = inputs(4, 3)
    x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    assert_close(
        *(call(name, m)(x, p, q) for m in (fast, THEIRS)), check_stride=True, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["nearest", "area", "linear"])
def test_interpolate_gives_pytorchs_strides_and_its_dtype_under_autocast(mode, rank):
    mode = mode.replace("linear", ["linear", "bilinear", "trilinear"][rank - 1])
    x = normal((2, *[6] * rank, 3))[0].bfloat16().movedim(-1, 1)
    for given in x, x[..., :4], x.contiguous():
        with torch.autocast("cpu", torch.bfloat16):
            results = [m.interpolate(given, 12, mode=mode) for m in (fast, THEIRS)]
        assert_close(*results, check_stride=True, rtol=0, atol=0.05)


def test_a_class_of_nan_is_like_no_other():
    idxs = torch.tensor([torch.nan, 2, torch.nan, 1, torch.nan, 2, torch.nan, 0])
    kept = fast.batched_nms(boxes(1).repeat(8, 1), -torch.arange(8.0), idxs, 0.5)
    assert kept.tolist() == [0, 1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"box_iou"}))
def test_bfloat16_under_autocast_is_rounded_once(name):
    x, p, q = inputs(4, 3)
    x = x.detach().bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y, (gradient,) = with_gradient(call(name, fast), (x, p, q))
    assert (y.dtype, gradient.dtype) == (
        torch.float32 if name == "grid_sample" else x.dtype,
        x.dtype,
    )
    assert_close(y, call(name, THEIRS)(x.float(), p, q).to(y.dtype), rtol=0.01, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32])
def test_quantized_tensors_give_torchvisions_results(dtype):
    x, rows, scores = (
        torch.quantize_per_tensor(t, 0.25, 10, dtype)
        for t in (normal((1, 2, 16, 16))[0], functional.pad(boxes(9), (1, 0)), torch.arange(9.0))
    )
    ours, theirs = (m.roi_align(x, rows, 3) for m in (fast, THEIRS))
    assert (ours.dtype, ours.q_scale(), ours.q_zero_point()) == (dtype, 0.25, 10)
    assert_close(ours.dequantize(), theirs.dequantize(), rtol=0, atol=0.25)
    assert_close(*(m.nms(rows[:, 1:], scores, 0.2) for m in (fast, THEIRS)))


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("roi_align", [torch.ones(1, 1, 4, 4), torch.ones(1, 4), 2], AssertionError),
        ("roi_pool", [torch.ones(1, 1, 4, 4), [torch.ones(1, 3)], 2], AssertionError),
        ("nms", [torch.ones(3, 4), torch.ones(4), 0.5], RuntimeError),
        ("nms", [torch.ones(3, 5), torch.ones(3), 0.5], RuntimeError),
        ("deform_conv2d", [torch.ones(1, 1, 4, 4)] * 3, RuntimeError),
        ("grid_sample", [torch.ones(1, 1, 4, 4)] * 2, RuntimeError),
        ("box_iou", [torch.ones(1, 4), torch.ones(1, 4), "yxyx"], ValueError),
        ("interpolate", [torch.ones(1, 1, 4)], ValueError),
        ("interpolate", [torch.ones(1, 1, 4), (2, 2)], ValueError),
        ("interpolate", [torch.ones(1, 1, 4), 2, None, "nearest", False], ValueError),
    ],
)
def test_an_error_has_their_type_and_ours(name, arguments, error):
    for module, expected in [(THEIRS, error), (fast, error), (fast, ValueError)]:
        with pytest.raises(expected):
            getattr(module, name)(*arguments)


# Each function's own arguments


@pytest.mark.parametrize("name", ["grid_sample", "interpolate"])
def test_the_arguments_are_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in (fast, THEIRS))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample_is_pytorchs(mode):
    x, grid = normal((2, 3, 5, 6), (2, 4, 3, 2))
    for options in itertools.product(["zeros", "border", "reflection"], [None, True]):
        assert_near(*(m.grid_sample(x, grid, mode, *options) for m in (fast, THEIRS)))


@pytest.mark.parametrize(
    ("mode", "rank"),
    [
        *itertools.product(["nearest", "nearest-exact", "area"], [1, 2, 3]),
        *[("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)],
    ],
)
def test_interpolate_is_pytorchs(mode, rank):
    (x,) = normal((2, 2, *(26, 10, 7)[:rank]))
    amounts = [{"size": 22}, {"size": (52, 3, 7)[:rank]}, {"scale_factor": (0.4, 1.7, 2)[:rank]}]
    amounts += [
        {"scale_factor": scale, "recompute_scale_factor": again}
        for scale, again in itertools.product([1.05, 2.03, 3], [None, True])
    ]
    extras = [{}, *[{"align_corners": True}] * mode.endswith(("linear", "cubic"))]
    extras += [{"antialias": True}] * mode.startswith("bi")
    for amount, extra in itertools.product(amounts, extras):
        ours, theirs = (m.interpolate(x, mode=mode, **amount, **extra) for m in (fast, THEIRS))
        assert_close(ours, theirs, rtol=0, atol=1e-4, msg=f"{amount} {extra}")


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_pytorchs_pixels_at_every_size(mode):
    for size, count in itertools.product(range(2, 48, 4), range(1, 48)):
        x = torch.arange(float(size))[None, None]
        assert fast.interpolate(x, count, mode=mode).equal(THEIRS.interpolate(x, count, mode=mode))


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.float32, {"mode": "lanczos", "antialias": True}, "no op for"),
        (torch.float32, {"mode": "bicubic", "antialias": True, "align_corners": True}, "no op"),
        (torch.uint8, {"mode": "bilinear"}, "filters only floats"),
        (torch.float32, {"mode": "linear"}, "no mode 'linear' for 4 axes"),
    ],
)
def test_interpolate_refuses_what_it_has_no_op_for(dtype, options, message):
    with pytest.raises(NotImplementedError, match=message):
        fast.interpolate(torch.ones(1, 1, 4, 4, dtype=dtype), 2, **options)


def test_deform_conv2d_is_torchvisions():
    tensors = normal((2, 6, 7, 8), (2, 36, 4, 4), (4, 3, 3, 2), (4,), (2, 18, 4, 4))
    x, offset, weight, bias, mask = (t.requires_grad_() for t in tensors)
    results = [m.deform_conv2d(x, offset, weight, bias, 2, (1, 0), 1, mask) for m in (fast, THEIRS)]
    assert_near(*((y, torch.autograd.grad(y.sin().sum(), tensors)) for y in results))
    far = torch.full_like(offset, torch.inf)
    assert_near(*(m.deform_conv2d(x, far, weight, bias, 2, (1, 0)) for m in (fast, THEIRS)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("fmt", ["xyxy", "xywh", "cxcywh"])
def test_box_iou_is_torchvisions_with_batches_and_empty_boxes(fmt, dtype):
    a, b = (functional.pad(boxes(n).round(), (0, 0, 0, 1)).to(dtype) for n in (5, 3))
    for pair in [(a, b), (a[:0], b), (a.view(3, 1, 2, 4), b.view(2, 2, 4))]:
        assert_close(*(m.box_iou(*pair, fmt) for m in (fast, THEIRS)), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_rotated_box_iou_is_torchvisions(fmt, dtype):
    rotated = torch.cat([boxes(7), 50 * normal((7, 1))[0]], 1).to(dtype)
    given = torchvision.ops.box_convert(rotated, "cxcywhr", fmt)
    assert_near(*(m.box_iou(given[:4], given[4:], fmt) for m in (fast, THEIRS)))


@pytest.mark.parametrize("name", ["large_fpn", "large_320_fpn"])
def test_the_mobilenet_detectors_take_the_pooler(name):
    torch.manual_seed(0)
    build = getattr(torchvision.models.detection, f"fasterrcnn_mobilenet_v3_{name}")
    few = {"box_batch_size_per_image": 8, "rpn_post_nms_top_n_test": 8}
    model = build(weights_backbone=None, num_classes=2, min_size=96, max_size=128, **few)
    image, target = torch.rand(3, 96, 128), {"boxes": 4 * boxes(2), "labels": torch.ones(2).long()}

    def losses():
        torch.manual_seed(1)
        with torch.no_grad():
            return model.train()([image] * 2, [target] * 2)

    expected = losses()
    model.roi_heads.box_roi_pool = fast.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    assert_near(losses(), expected)
    assert len(model.eval()([image])) == 1
