"""The examples that run published weights, beside `transformers`. They download the models once."""

import runpy
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from skimage.data import coffee

pytestmark = pytest.mark.filterwarnings("ignore")


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_detr_finds_what_is_on_the_table_as_transformers_does(tmp_path, capsys):
    from transformers import DetrForObjectDetection

    detect, photo = example("detect"), Image.fromarray(coffee())
    photo.save(tmp_path / "coffee.png")
    detect["main"](str(tmp_path / "coffee.png"), str(tmp_path / "found.png"))
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("cup", "spoon", "dining table"))
    with Image.open(tmp_path / "found.png") as drawn:
        assert (np.asarray(drawn) == (0, 255, 0)).all(axis=2).any()

    image = detect["as_input"](photo)[:, ::3, ::4]
    logits, boxes = detect["detect"](detect["load"]()[0], image)
    with torch.inference_mode():
        model = DetrForObjectDetection.from_pretrained(detect["MODEL"])
        theirs = model(torch.from_numpy(image.transpose(0, 3, 1, 2).copy()))
    assert_allclose(logits, theirs.logits[0], atol=2e-3)
    assert_allclose(boxes, theirs.pred_boxes[0], atol=2e-4)


def test_the_photograph_is_never_overwritten(tmp_path):
    (photo := tmp_path / "photo.png").write_bytes(b"kept")
    with pytest.raises(SystemExit, match="is the photograph itself"):
        example("detect")["main"](str(photo), str(photo))
    assert photo.read_bytes() == b"kept"


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
def test_wav2vec2_writes_down_speech_as_transformers_does(tmp_path, capsys):
    from transformers import Wav2Vec2ForCTC

    transcribe, path = example("transcribe"), str(tmp_path / "speech.wav")
    sentence = "the children are playing in the garden"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, sentence], check=True)
    transcribe["main"](path)
    assert capsys.readouterr().out == f"{sentence.upper()}\n"

    samples = transcribe["read_speech"](path)
    with torch.inference_mode():
        model = Wav2Vec2ForCTC.from_pretrained(transcribe["MODEL"])
        theirs = model(torch.from_numpy(samples)[None]).logits[0]
    assert_allclose(transcribe["logits_of"](transcribe["load"]()[0], samples), theirs, atol=1e-2)


@pytest.mark.parametrize(("width", "count", "why"), [(1, 8000, "8 bits"), (2, 0, "shorter than")])
def test_a_wav_file_that_cannot_be_used_is_explained(tmp_path, width, count, why):
    with wave.open(path := str(tmp_path / "sound.wav"), "wb") as file:
        file.setparams((1, width, 8000, count, "NONE", ""))
        file.writeframes(bytes(width * count))
    with pytest.raises(SystemExit, match=why):
        example("transcribe")["main"](path)
