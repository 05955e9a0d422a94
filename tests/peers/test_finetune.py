"""examples/finetune.py, beside PyTorch. It downloads the model once."""

import numpy as np
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

from benchmarks.networks.finetuning import in_pytorch, load_example


def test_the_losses_are_pytorchs_for_twenty_steps():
    example, digits = load_example(), load_digits()
    pretrained = example["load_tensors"]()
    maps = example["third_stage_maps"](pretrained, digits.images[:80])
    model = example["LastStage"](pretrained, np.random.default_rng(0))
    peer = in_pytorch(example, model, channels_last=False)
    batches = [np.arange(16 * step, 16 * step + 16) % 80 for step in range(20)]
    ours, theirs = (
        [learn(maps[batch], digits.target[batch]) for batch in batches]
        for learn in (model.learn, peer)
    )
    assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-1] < ours[0] / 2
