"""What the first release's PyTorch and ONNX adapters offered, and the files that it wrote."""

import pickle

import pytest
import torch
import torchvision
from torch.nn import functional
from torch.testing import assert_close

from opdeck.compat import onnx
from opdeck.compat import torch as fast

from ..released.conftest import FILES, assert_surface_kept, with_plugin  # noqa: F401

ONNX_OPERATORS = """
AveragePool BatchNormalization Col2Im Conv ConvTranspose Elu GroupNormalization LRN MaxPool
MaxUnpool NonMaxSuppression RoiAlign Softmax SoftmaxCrossEntropyLoss Softplus
"""

# The second box overlaps the first, and the third is large enough for the coarser map.
BOXES = torch.tensor([[0, 1.3, 2.2, 11.1, 12.4], [0, 2.1, 2.6, 11.8, 13.3], [0, 0, 0, 40.6, 38.2]])

# Loads each graph with no more registered than its author's program would have, and runs it.
RUN_GRAPHS = """
import pathlib, sys
import torch
from opdeck import registry
from opdeck.compat.torch import wrap

files, folder = map(pathlib.Path, sys.argv[1:])
results = {}

def run(*names):
    for name in names:
        inputs = torch.load(folder / "inputs.pt")[name.partition(".")[0]]
        path = files / name
        graph = torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
        outputs = graph(*inputs)
        if name.startswith("layers"):
            outputs = outputs, *torch.autograd.grad(outputs.sin().sum(), inputs)
        results[name] = inputs, outputs

run("detector.pt", "detector.pt2")
for op in ["conv", "batch_norm", "sgd", "rms_norm"]:
    wrap(op)
wrap(registry.get("relu", "cpu"))
wrap(registry.get("max_pool", backend="reference"))
run("layers.pt", "layers.pt2", "step.pt", "step.pt2", "pullback.pt2")
torch.save(results, folder / "results.pt")
"""

formats = pytest.mark.parametrize("suffix", [".pt", ".pt2"], ids=["traced", "exported"])


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def inputs_of(graph):
    return {
        "detector": [*normal((1, 1, 12, 12)), BOXES, torch.tensor([0.5, 0.9, 0.7])],
        "layers": [t.requires_grad_() for t in normal((2, 2, 4, 6), (3, 2, 3, 3), (3,))],
        "step": [*normal((2, 2, 4, 6), (2,), (2,), (2,)), torch.tensor([2.0, 3.0]), torch.ones(2)],
        "pullback": normal((2, 3, 4, 6), (2, 2, 4, 6), (3, 2, 3, 3)),
    }[graph]


@pytest.fixture(scope="module")
def results(with_plugin, tmp_path_factory):  # noqa: F811
    """Map each stored graph to its inputs and its outputs, after a run in a new process."""
    folder = tmp_path_factory.mktemp("graphs")
    graphs = ["detector", "layers", "step", "pullback"]
    torch.save({graph: inputs_of(graph) for graph in graphs}, folder / "inputs.pt")
    with_plugin("-c", RUN_GRAPHS, FILES, folder)
    return torch.load(folder / "results.pt")


def pooler_of_torchvision(output_size):
    return torchvision.ops.MultiScaleRoIAlign(
        ["fine", "coarse"], output_size, 2, canonical_scale=16, canonical_level=2
    )


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("module", ["opdeck.compat.onnx", "opdeck.compat.torch"])
def test_names_keep_their_parameters_order_and_defaults(module):
    assert_surface_kept(module)


def test_every_onnx_operator_is_still_there():
    assert set(ONNX_OPERATORS.split()) <= {operator.__name__ for operator in onnx.OPERATORS}


@pytest.mark.parametrize(
    ("name", "scales", "image_size"),
    # A pooler that has been called keeps that call's scales, whatever the images' size is now.
    [("pooler_new.pickle", None, 64), ("pooler_used.pickle", [0.5, 0.25], 256)],
)
def test_a_pickled_pooler_keeps_its_settings_and_pools(name, scales, image_size):
    pooler = pickle.loads((FILES / name).read_bytes())
    assert type(pooler) is fast.MultiScaleRoIAlign
    assert pooler.scales == scales
    maps = dict(zip(["fine", "coarse"], normal((1, 2, 32, 32), (1, 2, 16, 16)), strict=True))
    expected = pooler_of_torchvision((2, 3))(maps, [BOXES[:, 1:]], [(64, 64)])
    assert_near(pooler(maps, [BOXES[:, 1:]], [(image_size, image_size)]), expected)


@formats
def test_a_graph_of_detection_ops_needs_only_the_adapters_import(results, suffix):
    x, boxes, scores = inputs_of("detector")
    maps = {"fine": x, "coarse": x[..., ::2, ::2]}
    expected = (
        torchvision.ops.roi_align(x, boxes, (2, 3), 0.5, 2, aligned=True),
        torchvision.ops.roi_pool(x, boxes, 2, 0.5),
        torchvision.ops.nms(boxes[:, 1:], scores, 0.5),
        pooler_of_torchvision(2)(maps, [boxes[:, 1:]], [(24, 24)]),
    )
    assert_near(results[f"detector{suffix}"][1], expected)


@formats
def test_a_graph_with_pinned_ops_and_a_plugins_has_its_values_and_gradients(results, suffix):
    x, weight, gain = inputs = inputs_of("layers")
    pooled = functional.max_pool2d(functional.conv2d(x, weight, padding=1).relu(), 2)
    y = functional.rms_norm(pooled, (3,), gain, eps=0.25)
    assert_near(results[f"layers{suffix}"][1], (y, *torch.autograd.grad(y.sin().sum(), inputs)))


@formats
def test_a_graph_returns_new_statistics_and_leaves_the_old(results, suffix):
    x, _, beta, mean, var, _ = inputs_of("step")
    (_, gamma, _, *statistics, _), outputs = results[f"step{suffix}"]
    assert_near(statistics, [mean, var])
    y = functional.batch_norm(x, mean, var, gamma, beta, training=True, momentum=0.25)
    assert_near(outputs, (y, mean, var))


def test_an_exported_graph_updates_a_parameter_in_place(results):
    _, gamma, *_, grad = inputs_of("step")
    assert_near(results["step.pt2"][0][1], gamma - 0.5 * grad)


def test_a_graph_that_names_a_pullback_gives_the_gradients(results):
    dy, x, weight = inputs_of("pullback")
    y = functional.conv2d(x.requires_grad_(), weight.requires_grad_(), padding=1)
    assert_near(results["pullback.pt2"][1], torch.autograd.grad(y, (x, weight), dy))
