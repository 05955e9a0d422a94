"""`accelerate()` against torchvision's own kernels, for ordinary and for odd input."""

import gc
import importlib
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torchvision import models
from torchvision import ops as vision

from opdeck import DispatchError
from opdeck.compat.torch import _accelerate, accelerate
from opdeck.core.op import Op

NAN, INF = math.nan, math.inf
FORWARD = {"roi_average_align", "nms", "deform_conv"}
BACKWARD = {"roi_average_align_backward", "deform_conv_backward"}


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """The names of the ops of opdeck that have returned a result."""
    names, call = set(), Op.__call__

    def spy(op, *arrays, **options):
        result = call(op, *arrays, **options)
        names.add(op.name)
        return result

    monkeypatch.setattr(Op, "__call__", spy)
    torch.manual_seed(0)
    return names


def both_passes(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    dy = torch.arange(y.numel()).cos().view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, leaves, dy)


def assert_unchanged(call, tolerance=2e-5):
    """Require the values, dtypes and strides that torchvision's kernels give."""
    theirs = call()
    with accelerate():
        ours = call()
    assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_stride=True)


def random_boxes(count, size=12):
    corners = torch.rand(count, 2) * size - 2
    return torch.cat([corners, corners + 0.5 + torch.rand(count, 2) * size], 1)


def as_it_is(tensor):
    return tensor


def channels_last(tensor):
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


FORMS = [as_it_is, channels_last, strided, torch.Tensor.double]

# Turning it on and off


def is_on(ran):
    ran.clear()
    vision.nms(random_boxes(3), torch.rand(3), 0.5)
    return bool(ran)


def registrations():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("torchvision::")]
    return {name: torch._C._dispatch_dump(name) for name in names}


def test_a_block_restores_every_registration_even_if_it_raises(ran):
    before = registrations()
    with accelerate():
        changed = {name for name, now in registrations().items() if now != before[name]}
    assert {name.removeprefix("torchvision::") for name in changed} == {
        *("roi_align", "_roi_align_backward", "nms", "box_iou_rotated"),
        *("deform_conv2d", "_deform_conv2d_backward"),
    }
    with pytest.raises(KeyError), accelerate():
        raise KeyError
    assert registrations() == before
    assert not is_on(ran)


def test_blocks_nest_and_end_in_any_order_and_any_number_of_times(ran):
    first, second = accelerate(), accelerate()
    with second:
        with second, accelerate():
            assert is_on(ran)
        for _ in range(2):
            first.__exit__(None, None, None)
            assert is_on(ran)
    assert not is_on(ran)
    with first:
        assert is_on(ran)
    assert not is_on(ran)


def test_a_bare_call_outlives_its_result_and_a_block_in_every_thread(ran):
    with accelerate():
        accelerate()
    gc.collect()
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(is_on, ran).result()
    finally:
        (bare,) = _accelerate._in_force
        bare.__exit__(None, None, None)


def test_it_warns_of_nothing(capfd):
    torch.set_warn_always(True)  # Otherwise only the first override in a process would.
    try:
        with accelerate():
            assert capfd.readouterr() == ("", "")
    finally:
        torch.set_warn_always(False)


# ROI align


def align(rois, x=None, size=(2, 3), **options):
    x = torch.rand(2, 3, 9, 11) if x is None else x
    rois = torch.as_tensor(rois, dtype=x.dtype).reshape(-1, 5)
    return partial(both_passes, lambda x: vision.roi_align(x, rois, size, **options), x)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("ratio", "aligned", "size"), [(2, False, (2, 3)), (-1, True, 1)])
def test_roi_align_is_unchanged(ran, form, ratio, aligned, size):
    rois = torch.cat([torch.randint(2, (7, 1)), random_boxes(7, 24)], 1)
    options = {"spatial_scale": 0.5, "sampling_ratio": ratio, "aligned": aligned}
    assert_unchanged(align(form(rois), form(torch.rand(2, 3, 9, 11)), size, **options))
    assert ran == {"roi_average_align", "roi_average_align_backward"}


GOOD = [1, 1, 2, 6, 7]
ODD_REGIONS = {
    "fractional images": ([[0.7, 1, 1, 4, 4], [1.9, 1, 1, 4, 4], [-0.5, 1, 1, 4, 4]], {}),
    "reversed": ([0, 6, 6, 1, 1], {}),
    "reversed and aligned": ([0, 6, 1, 1, 6], {"aligned": True, "sampling_ratio": 2}),
    "not finite": ([[0, NAN, 1, 4, 4], GOOD, [0, 1, 1, INF, 4], [0, -INF, 1, 4, 4]], {}),
    "not finite and aligned": ([[0, 1, 1, -INF, 4], GOOD], {"aligned": True}),
    "raised to a pixel": ([[0, 1, 1, -INF, 4], [0, INF, 1, 4, 4]], {"sampling_ratio": 2}),
    "huge": ([[0, 1, 1, 1e30, 4], GOOD, [0, 1, 1, -1e9, 4]], {"sampling_ratio": 2}),
    "huge and aligned": ([[0, 1, 1, 1e8, 4], GOOD], {"sampling_ratio": 2, "aligned": True}),
    "a scale of 0": (GOOD, {"spatial_scale": 0.0}),
    "a negative scale": ([0, -1, -2, -6, -7], {"spatial_scale": -1.0}),
    "no boxes": ([], {}),
    "no images": ([], {"x": torch.ones(0, 3, 4, 4)}),
    "no channels": (GOOD, {"x": torch.ones(2, 0, 4, 4)}),
    "no bins": (GOOD, {"size": (0, 2)}),
}


@pytest.mark.parametrize(("rois", "options"), ODD_REGIONS.values(), ids=ODD_REGIONS)
def test_roi_align_survives_what_torchvision_does(rois, options):
    assert_unchanged(align(rois, **options))


def test_a_huge_sampling_ratio_is_capped():
    x = torch.rand(2, 1, 9, 9, dtype=torch.float64)
    assert_unchanged(align(GOOD, x, 1, sampling_ratio=1025), 1e-6)


# Overlaps


@pytest.mark.parametrize("form", [as_it_is, strided, torch.Tensor.double])
@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.3, 0.5, 0.7, 1.0, 1.5, INF, NAN, -0.1])
def test_nms_is_unchanged_for_odd_boxes_tied_scores_and_any_threshold(ran, form, threshold):
    boxes, scores = random_boxes(200, 6).round(), torch.rand(200).round(decimals=1)
    boxes[:3] = torch.tensor([[1, 1, 1, 1], [4, 4, 0, 0], [0, 0, NAN, 4]])
    scores[4:7] = torch.tensor([NAN, INF, -INF])
    assert_unchanged(partial(vision.nms, form(boxes), form(scores), threshold))
    assert_unchanged(partial(vision.nms, form(boxes)[:0], form(scores)[:0], threshold))
    assert ran == (set() if threshold < 0 else {"nms"})


def test_an_overlap_on_the_threshold_is_rounded_as_torchvision_rounds_it():
    boxes, scores = torch.tensor([[0, 0, 10, 1.0], [0, 0, 3, 1]]), torch.tensor([2.0, 1])
    with accelerate():
        assert vision.nms(boxes, scores, 0.3).tolist() == [0]
        assert vision.nms(boxes.double(), scores.double(), 0.3).tolist() == [0, 1]


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_box_that_is_not_finite_overlaps_nothing(value):
    boxes = torch.tensor([[0, 0, value, 4], [0, 0, 4, 4], [0, 0, 4, 3], [value, 0, 4, 4]])
    with accelerate():
        assert vision.nms(boxes, torch.tensor([4.0, 3, 2, 1]), 0.0).tolist() == [0, 1, 3]


def test_below_a_threshold_of_zero_boxes_with_no_area_spare_each_other():
    boxes = torch.tensor([[1, 1, 1, 1.0], [0, 0, 4, 4], [7, 7, 7, 9]])
    assert_unchanged(partial(vision.nms, boxes, torch.tensor([3.0, 2, 1]), -1.0))


@pytest.mark.parametrize("form", [as_it_is, strided, torch.Tensor.double])
def test_rotated_overlaps_are_unchanged(ran, form):
    a, b = (torch.rand(n, 5) * torch.tensor([4, 4, 9, 9, 360]) + 1 for n in (9, 6))
    a[0, 0], a[1, 4], a[2, 2], a[3, 2], a[4, 3] = NAN, INF, 0, -3, -3
    a[5, 2:4] *= -1
    kept = a.clone()
    assert_unchanged(partial(vision.box_iou, form(a), form(b), fmt="cxcywhr"))
    assert_unchanged(partial(vision.box_iou, form(a)[:0], form(b), fmt="cxcywhr"))
    assert ran == {"box_iou"}
    assert_close(a, kept, equal_nan=True)


# Deformable convolution


def layer(form=as_it_is, batch=2, size=(5, 6), windows=(3, 4), options=None, **replaced):
    tensors = {
        "input": torch.randn(batch, 4, *size),
        "offset": torch.randn(batch, 36, *windows),
        "weight": torch.randn(6, 2, 3, 3),
        "bias": torch.randn(6),
        "mask": torch.rand(batch, 18, *windows),
    } | replaced
    given = {name: form(tensor) for name, tensor in tensors.items() if tensor is not None}

    def convolve(*leaves):
        return vision.deform_conv2d(**dict(zip(given, leaves, strict=True)), **options or {})

    return partial(both_passes, convolve, *given.values())


@pytest.mark.parametrize("form", FORMS)
def test_deform_conv2d_is_unchanged(ran, form):
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    assert_unchanged(layer(form, windows=(3, 6), options=options))
    assert ran == {"deform_conv", "deform_conv_backward"}


ODD_LAYERS = {
    "no mask or bias": {"mask": None, "bias": None},
    "offsets of 0": {"offset": torch.zeros(2, 36, 5, 6), "mask": None, "options": {"padding": 1}},
    "no images": {"batch": 0},
    "no pixels": {"size": (0, 0), "windows": (2, 2), "options": {"padding": 2}},
    "a window that hangs over": {"size": (2, 2), "windows": (1, 1), "options": {"stride": 2}},
    "a bias with two axes": {"bias": torch.ones(1, 6)},
}


@pytest.mark.parametrize("changes", ODD_LAYERS.values(), ids=ODD_LAYERS)
def test_deform_conv2d_survives_what_torchvision_does(changes):
    assert_unchanged(layer(**changes))


def test_an_infinite_offset_reads_zero_and_a_wider_bias_promotes():
    x, weight, offset = torch.rand(1, 2, 4, 4), torch.rand(3, 2, 2, 2), torch.rand(1, 8, 3, 3)
    offset[0, :3, 1, 1] = torch.tensor([INF, 1e30, -INF])
    assert_unchanged(partial(vision.deform_conv2d, x, offset, weight, torch.rand(3).double()))


def test_float16_is_unchanged_but_for_its_rounding():
    assert_unchanged(align(GOOD, torch.rand(2, 3, 9, 11).half()), 5e-3)
    offset = torch.randint(-8, 8, (2, 36, 3, 4)) / 4  # torchvision adds positions in float16.
    assert_unchanged(layer(torch.Tensor.half, offset=offset), 3e-2)


# Errors

MAP, ROIS, BOXES = torch.ones(2, 1, 8, 8), torch.tensor([GOOD]).float(), torch.ones(3, 4)
REFUSED = {
    "mixed align": partial(vision.roi_align, MAP, ROIS.double(), 2),
    "bfloat16 align": partial(vision.roi_align, MAP.bfloat16(), ROIS.bfloat16(), 2),
    "integer align": partial(vision.roi_align, MAP.int(), ROIS.int(), 2),
    "three axes": partial(vision.roi_align, MAP[0], ROIS, 2),
    "negative bins": partial(vision.roi_align, MAP, ROIS, -1),
    "negative samples": align([0, 9, 1, 1, 6], aligned=True),
    "four columns": partial(torch.ops.torchvision.roi_align, MAP, BOXES, 1.0, 2, 2, 2, False),
    "mixed nms": partial(vision.nms, BOXES, torch.ones(3).double(), 0.5),
    "float16 nms": partial(vision.nms, BOXES.half(), torch.ones(3).half(), 0.5),
    "volumes": partial(vision.nms, torch.ones(3, 6), torch.ones(3), 0.5),
    "too few scores": partial(vision.nms, BOXES, torch.ones(2), -1.0),
    "mixed rotated": partial(vision.box_iou, ROIS, ROIS.double(), fmt="cxcywhr"),
    "upright as rotated": partial(vision.box_iou, BOXES, BOXES, fmt="cxcywhr"),
    "mixed layer": layer(weight=torch.ones(6, 2, 3, 3).double()),
    "wrong windows": layer(windows=(3, 3)),
    "wrong offset": layer(offset=torch.ones(2, 37, 3, 4)),
    "wrong mask": layer(mask=torch.ones(2, 9, 3, 4)),
    "wrong bias": layer(bias=torch.ones(5)),
    "negative padding": layer(options={"padding": -1}),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_what_torchvision_refuses_raises_its_kind_of_error(call):
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        call()
    with accelerate(), pytest.raises(theirs.type):
        call()


CRASHES = {
    r"rois\[1\] is \[0.0, nan": align([GOOD, [0, NAN, 1, 4, 4]], sampling_ratio=2),
    r"rois\[0\] is \[0.0, 1.0, 1.0, inf": align([0, 1, 1, INF, 4], sampling_ratio=2),
    "scaled by nan": align(GOOD, spatial_scale=NAN, sampling_ratio=2),
    "is 2, but x holds 2 images": align([2, 1, 1, 4, 4]),
    "is -1, but x holds 2 images": align([NAN, 1, 1, 4, 4]),
    "no pixel": align(GOOD, torch.ones(2, 1, 0, 4)),
    "offset holds NaN": layer(offset=torch.full((2, 36, 3, 4), NAN)),
    "stride": layer(options={"stride": 0}),
}


@pytest.mark.parametrize(("message", "call"), CRASHES.items(), ids=range(len(CRASHES)))
def test_what_crashes_torchvision_or_has_it_read_stray_memory_is_an_error(message, call):
    with accelerate(), pytest.raises(RuntimeError, match=message):
        call()


# PyTorch's other ways to run a model


class Head(torch.nn.Module):
    def __init__(self, deforms=True):
        super().__init__()
        self.deforms = deforms
        self.weight = torch.nn.Parameter(torch.randn(3, 3, 1, 1))

    def forward(self, x, boxes, scores):
        if self.deforms:
            x = vision.deform_conv2d(x, x[:, :2], self.weight)
        kept = boxes[vision.nms(boxes, scores, 0.5)]
        rois = torch.cat([torch.zeros_like(kept[:, :1]), kept], 1)
        return vision.roi_align(x, rois, (2, 2), 1.0, 2).flatten(1)


def inputs(count):
    return channels_last(torch.rand(1, 3, 12, 12)), random_boxes(count), torch.rand(count)


COUNT = torch.export.Dim("count", min=2)
DYNAMIC = {"dynamic_shapes": (None, {0: COUNT}, {0: COUNT})}
CONVERSIONS = {
    "eager": as_it_is,
    "script": torch.jit.script,
    "trace": lambda head: torch.jit.trace(head, inputs(5)),
    "compile": partial(torch.compile, backend="aot_eager", fullgraph=True),
    "compile with graph breaks": partial(torch.compile, backend="aot_eager"),
    "export": lambda head: torch.export.export(head, inputs(5), **DYNAMIC).module(),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.* (deprecated|not supported)")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.filterwarnings("ignore:`create_unbacked_symint` is deprecated")  # In torchvision.
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # In Dynamo, at any graph break.
@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_converted_model_runs_on_opdeck_only_while_it_is_on(ran, convert):
    torch.compiler.reset()
    head, (x, *rest) = Head(), inputs(9)
    theirs = both_passes(lambda x: head(x, *rest), x)
    with accelerate():
        converted = convert(head)
        ran.clear()
        assert_close(both_passes(lambda x: converted(x, *rest), x), theirs)
    assert ran == FORWARD | BACKWARD
    ran.clear()
    assert_close(both_passes(lambda x: converted(x, *rest), x), theirs)
    assert not ran


def test_autocast_widens_bfloat16_for_opdeck(ran):
    x, *rest = (tensor.bfloat16() for tensor in inputs(9))
    with torch.autocast("cpu"):
        assert_unchanged(partial(both_passes, lambda x: Head(False)(x, *rest), x), 1e-2)
    assert ran == {"nms", "roi_average_align", "roi_average_align_backward"}


@pytest.mark.filterwarnings("ignore")  # The exporters warn of their own workings.
@pytest.mark.parametrize("options", [DYNAMIC, {"dynamo": False}], ids=["dynamo", "script"])
def test_an_onnx_export_has_the_standard_operators(ran, tmp_path, options):
    head, example, path = Head(False).eval(), inputs(9), tmp_path / "head.onnx"
    with accelerate():
        torch.onnx.export(head, example, path, verbose=False, **options)
        ours = head(*example)
    assert ran == {"nms", "roi_average_align"}
    session = onnxruntime.InferenceSession(path)
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), example, strict=True)}
    assert_close(torch.from_numpy(session.run(None, feed)[0]), ours)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_quantized_tensors_and_roi_pool_stay_with_torchvision(ran):
    x, rois = (torch.quantize_per_tensor(t, 0.5, 0, torch.quint8) for t in (MAP[:1], ROIS * 0))
    assert_unchanged(lambda: vision.roi_align(x, rois, 2).dequantize())
    assert_unchanged(partial(vision.roi_pool, MAP, ROIS, 2))
    assert not ran


# The GPU, as far as fake tensors show it


@pytest.fixture
def with_cupy(monkeypatch):
    monkeypatch.setattr(_accelerate, "_has_cupy", lambda: True)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("installed", [True, False])
def test_the_gpus_kernels_are_replaced_only_with_cupy(monkeypatch, installed):
    def load(device):
        if not installed:
            raise DispatchError("no CuPy")
        return SimpleNamespace()

    monkeypatch.setattr(_accelerate, "array_module", load)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    before = registrations()
    with accelerate():
        assert ("CUDA (inactive)" in registrations()["torchvision::nms"]) == installed
    assert registrations() == before


def test_deterministic_algorithms_reach_the_operator_on_a_gpu(with_cupy, monkeypatch):
    module = importlib.import_module("torchvision.ops.roi_align")
    monkeypatch.setattr(module, "is_compile_supported", lambda device: True)
    monkeypatch.setattr(module, "_roi_align", lambda *_: "composed")
    with FakeTensorMode():
        x, rois = torch.empty(1, 3, 8, 8, device="cuda"), torch.empty(4, 5, device="cuda")
        with accelerate():
            assert vision.roi_align(x, rois, 2).shape == (4, 3, 2, 2)
        assert vision.roi_align(x, rois, 2) == "composed"


def test_a_deterministic_backward_pass_is_refused_only_once_it_is_off(with_cupy):
    with FakeTensorMode():  # Autograd cannot start on a missing card, so its node is called here.
        x, rois = torch.empty(1, 3, 8, 8, requires_grad=True), torch.empty(4, 5)
        dy = torch.empty(4, 3, 2, 2, device="cuda")
        with accelerate():
            y = vision.roi_align(x, rois, 2)
            y.grad_fn.saved_tensors[0].fake_device = dy.device
            with torch.no_grad():
                assert y.grad_fn.apply(dy)[0].shape == x.shape
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            y.grad_fn.apply(dy)


def test_the_formulas_for_deterministic_algorithms_give_torchvisions_gradients(with_cupy, ran):
    assert_unchanged(align(GOOD, spatial_scale=0.5, sampling_ratio=3, aligned=True))
    assert_unchanged(layer(windows=(3, 6), options={"stride": (2, 1), "padding": 1}))
    assert ran > BACKWARD


# The stock detectors

SMALL = {"min_size": 64, "max_size": 64}
TWO_STAGE = SMALL | {
    "rpn_post_nms_top_n_train": 8,
    "rpn_post_nms_top_n_test": 8,
    "box_batch_size_per_image": 4,
    "box_detections_per_img": 2,
    "box_score_thresh": 0.0,
}


@pytest.mark.parametrize("name", models.list_models(models.detection))
def test_a_stock_detector_trains_and_detects_as_it_did(ran, name):
    two_stage = "rcnn" in name
    options = TWO_STAGE if two_stage else {"score_thresh": 0.0} | ({} if "ssd" in name else SMALL)
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=2, **options)
    model.requires_grad_(False)
    trained = model.backbone.fpn.layer_blocks[0] if two_stage else model.head.regression_head
    trained = list(trained.requires_grad_().parameters())
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # So that one step leaves statistics fit for inference.
    images = list(torch.rand(1 if "vgg" in name else 2, 3, 64, 64))
    target = {
        "boxes": torch.tensor([[8.0, 10, 40, 50]]),
        "labels": torch.tensor([1]),
        "masks": (torch.rand(1, 64, 64) > 0.5).byte(),
        "keypoints": torch.tensor([20.0, 30, 1]).repeat(1, 17, 1),
    }

    def train():
        torch.manual_seed(1)
        losses = model.train()(images, [target] * len(images))
        return losses, torch.autograd.grad(sum(losses.values()), trained)

    def detect():
        (found,) = model.eval()(images[:1])
        assert len(found["scores"])
        return found["scores"], found["boxes"].sort(0).values  # Near ties may swap.

    theirs = train()
    with accelerate():
        ours = train()
    assert_close(ours[0], theirs[0], rtol=1e-4, atol=1e-5)
    for mine, other in zip(ours[1], theirs[1], strict=True):
        assert (mine - other).norm() <= 1e-2 * other.norm()  # A ReLU near 0 can go either way.
    pooled = {"nms", "roi_average_align"}
    assert ran == (pooled | {"roi_average_align_backward"} if two_stage else set())
    ran.clear()
    with torch.inference_mode():
        assert_unchanged(detect, 1e-3)
    assert ran == (pooled if two_stage else {"nms"})
