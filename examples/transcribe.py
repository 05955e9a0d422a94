"""Turns English speech in a WAV file into text with a real wav2vec 2.0, on NumPy and opdeck alone.

pip install ".[examples]"
python examples/transcribe.py SPEECH.wav
"""

import json
import sys
import wave
from pathlib import Path
from typing import Any

import numpy as np

from opdeck import freeze, ops

MODEL = "facebook/wav2vec2-base-960h"
RATE, SHORTEST = 16_000, 400  # Samples in a second, and in one frame.
STRIDES, LAYERS, HEADS = (5, 2, 2, 2, 2, 2, 2), 12, 12
POSITIONS = "encoder.pos_conv_embed.conv"

Layers = dict[str, tuple[Any, Any]]


def prepare(tensors: dict[str, Any]) -> Layers:
    """Return each layer's frozen weight and its bias. Convolutions' weights are channels-last."""
    tensors = {key.removeprefix("wav2vec2."): value for key, value in tensors.items()}
    # This weight is stored as a direction and a length for each tap.
    direction, length = tensors[f"{POSITIONS}.weight_v"], tensors[f"{POSITIONS}.weight_g"]
    norms = np.sqrt(np.square(direction).sum((0, 1), np.float64)).astype(np.float32)
    tensors[f"{POSITIONS}.weight"] = direction * (length / norms)
    layers = {}
    for name in (key.removesuffix(".weight") for key in tensors if key.endswith(".weight")):
        weight = tensors[f"{name}.weight"]
        weight = np.ascontiguousarray(weight.swapaxes(1, 2)) if weight.ndim == 3 else weight
        layers[name] = freeze(weight), tensors.get(f"{name}.bias")
    return layers


def logits_of(layers: Layers, samples: Any) -> Any:
    """Take a normalised recording to `(frames, letters)` logits, with 50 frames in a second."""

    def conv(name: str, x: Any, **options: Any) -> Any:
        return ops.fused_conv(x, *layers[name], channels_last=True, **options)

    def dense(name: str, x: Any, skip: Any = None, activation: str | None = None) -> Any:
        return ops.linear(x, *layers[name], skip, activation=activation)

    def norm(name: str, x: Any) -> Any:
        return ops.layer_norm(x, *layers[name])

    stages = [f"feature_extractor.conv_layers.{number}" for number in range(len(STRIDES))]
    x = conv(f"{stages[0]}.conv", samples[None, :, None], stride=STRIDES[0])
    gamma, beta = layers[f"{stages[0]}.layer_norm"]
    x = ops.gelu(ops.group_norm(x, gamma, beta, groups=len(gamma), channels_last=True), out=x)
    for stage, stride in zip(stages[1:], STRIDES[1:], strict=True):
        x = conv(f"{stage}.conv", x, stride=stride, activation="gelu")
    x = dense("feature_projection.projection", norm("feature_projection.layer_norm", x))

    x += conv(POSITIONS, x, padding=[(64, 63)], groups=16, activation="gelu")
    x = norm("encoder.layer_norm", x[0])
    for name in (f"encoder.layers.{number}" for number in range(LAYERS)):
        q, k, v = (
            dense(f"{name}.attention.{part}_proj", x).reshape(len(x), HEADS, -1).swapaxes(0, 1)
            for part in "qkv"
        )
        attended = ops.attention(q, k, v).swapaxes(0, 1).reshape(x.shape)
        x = norm(f"{name}.layer_norm", dense(f"{name}.attention.out_proj", attended, x))
        wide = dense(f"{name}.feed_forward.intermediate_dense", x, activation="gelu")
        x = norm(f"{name}.final_layer_norm", dense(f"{name}.feed_forward.output_dense", wide, x))
    return dense("lm_head", x)


def read_speech(path: str) -> Any:
    """Return a WAV file's sound as one channel at the model's rate, with a deviation of 1."""
    with wave.open(path) as file:
        channels, width, rate, count, *_ = file.getparams()
        if width != 2:
            raise wave.Error(f"its samples have {8 * width} bits, but must have 16")
        sound = np.frombuffer(file.readframes(count), "<i2").reshape(-1, channels).mean(1) / 2**15
    if (length := round(len(sound) * RATE / rate)) < SHORTEST:
        raise wave.Error("it is shorter than 25 ms")
    sound = np.fft.irfft(np.fft.rfft(sound), length) * (length / len(sound))
    return ((sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)).astype(np.float32)


def load() -> tuple[Layers, dict[int, str]]:
    """Download the weights and the letters, or find them in Hugging Face's cache."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    vocabulary = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_text())
    letters = {number: letter.replace("|", " ") for letter, number in vocabulary.items()}
    return prepare(load_file(hf_hub_download(MODEL, "model.safetensors"))), letters


def main(path: str) -> None:
    """Print what is said."""
    try:
        samples = read_speech(path)
    except (EOFError, OSError, wave.Error) as error:
        sys.exit(f"{path} cannot be read as a WAV file: {error}")
    layers, letters = load()
    (labels,), (length,) = ops.ctc_greedy_decode(logits_of(layers, samples)[:, None])
    print("".join(letters[label] for label in labels[:length]).strip())


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
