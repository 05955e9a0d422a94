"""The `opdeck` command."""

import io
import json
import platform
import re
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import ExifTags, Image

import opdeck
from opdeck.cli import main, picture
from opdeck.cpu import builds

from .conftest import BUILDS, BUILT_IN, EMULATES, python

PLUGIN = """
@opdeck.op(outputs=lambda x: x, samples=lambda rng: [{"x": rng.standard_normal(5)}])
def double(x):
    return 2 * x

mine = opdeck.Backend("mine", device="cpu", api=1)

@mine.kernel("double")
def kernel(x, *, out):
    out[...] = %s
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command in an empty folder, and give its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    # One call will do for a time, since no test looks at how long it is.
    for command in ("bench", "demo"):
        monkeypatch.setattr(f"opdeck.cli.{command}.median_time", lambda f, *_: [f(), 0.001][1])

    def run_command(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run_command


@pytest.fixture
def plugin(install):
    """Give a function that installs an op, and a kernel that computes an expression."""
    return lambda value: install("extra", PLUGIN % value, ops=["double"], backends=["mine"])


def test_the_command_is_installed_and_runs_as_a_module():
    assert entry_points(group="console_scripts")["opdeck"].load() is main
    assert python("-m", "opdeck", "--version") == f"opdeck {opdeck.__version__}"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("frobnicate", 2, "invalid choice"),
        ("info maxpool", 1, "opdeck info: there is no op 'maxpool'; did you mean max_pool"),
        ("check maxpool", 1, "did you mean max_pool"),
        ("bench maxpool", 1, "did you mean max_pool"),
        ("check --backend cyton", 1, "did you mean cython"),
        ("bench --backend cyton", 1, "did you mean cython"),
    ],
)
def test_a_bad_command_fails_with_a_message(run, line, status, message):
    result = run(line)
    assert result.status == status
    assert message in result.out + result.err


def test_list_shows_ops_against_back_ends_and_their_origins(run, plugin):
    plugin("x + x")
    result = run("list")
    header, *rows = (re.split(" {2,}", line) for line in result.out.split("\n\n")[0].splitlines())
    table = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert result.status == 0
    assert table["unpool"].items() >= {"cython": "yes", "mine": "-", "from": "opdeck"}.items()
    assert table["double"].items() >= {"cython": "-", "mine": "yes", "from": "extra 1.0"}.items()


def test_list_as_json_goes_on_past_a_broken_plugin(run, plugin, install):
    plugin("x + x")
    install("broken", "1 / 0", ops=["bad"])
    listing = json.loads(run("list --json").out)
    assert {op["name"] for op in listing["ops"]} >= set(BUILT_IN)
    double = {"name": "double", "origin": "extra 1.0", "backends": ["mine", "reference"]}
    assert double in listing["ops"]
    assert {"name": "mine", "origin": "extra 1.0", "device": "cpu"} in listing["backends"]
    (problem,) = listing["problems"]
    assert "broken 1.0" in problem
    assert problem in run("list").err


def test_info_shows_the_signature_documentation_gradient_and_kernels(run):
    result = run("info max_unpool")
    assert result.status == 0
    assert result.out.startswith("max_unpool(x, indices, *, output_size, channels_last=False)\n")
    assert re.search(r"(?s)Put each value.*Gradient of: x\nBack ends: .*cython.*opdeck", result.out)


def test_check_reports_each_op(run):
    result = run("check max_unpool")
    assert result.status == 0
    assert re.fullmatch(r"ok +max_unpool on cython, backward .*\n1 passed, 0 failed\n", result.out)


@pytest.mark.parametrize(
    ("value", "error"), [("3 * x", "MismatchError: double on mine"), ("1 / 0", "ZeroDivisionError")]
)
def test_check_goes_on_past_a_failure_and_then_fails(run, plugin, value, error):
    plugin(value)
    result = run("check double max_unpool --json")
    report = json.loads(result.out)
    assert (result.status, report["ok"]) == (1, False)
    assert [(r["op"], r["ok"]) for r in report["results"]] == [
        ("double", False),
        ("max_unpool", True),
    ]
    assert report["results"][0]["error"].startswith(error)
    assert f"FAIL  double: {error}" in run("check double").out


def test_check_of_a_back_end_covers_the_ops_that_it_has(run, plugin):
    plugin("x + x")
    result = run("check --backend mine --json")
    assert result.status == 0
    assert [r["op"] for r in json.loads(result.out)["results"]] == ["double"]


def test_bench_has_a_row_for_the_op_and_one_for_its_backward_op(run):
    result = run("bench max_unpool")
    assert result.status == 0
    names = [line.split()[0] for line in result.out.splitlines()]
    assert names == ["op", "max_unpool", "max_unpool_backward"]


def test_bench_fails_if_a_kernel_does(run, plugin):
    plugin("1 / 0")
    result = run("bench --backend mine")
    assert result.status == 1
    assert "FAIL  double: ZeroDivisionError" in result.err


def test_a_time_is_the_median_after_a_warm_up(monkeypatch):
    clock = iter([0, 0.05, 1, 1.01, 2, 2.02, 3, 3.06])
    monkeypatch.setattr(opdeck.cli.common, "time", SimpleNamespace(perf_counter=clock.__next__))
    assert opdeck.cli.common.median_time(int) == pytest.approx(0.02)


@pytest.mark.parametrize("command", ["check", "bench"])
def test_a_progress_bar_shows_on_a_terminal_only(run, plugin, monkeypatch, command):
    plugin("x + x")
    assert run(f"{command} double").err == ""
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    run(f"{command} double")
    assert "0/1" in terminal.getvalue()


# doctor


@pytest.fixture
def faults(run, monkeypatch):
    """Give a function that runs the doctor, on a machine without CuPy, and lists its faults."""
    monkeypatch.setitem(sys.modules, "cupy", None)

    def examine():
        text, result = run("doctor"), run("doctor --json")
        report = json.loads(result.out)
        assert {"build", "threads", "gpu", "plugins"} <= {f["topic"] for f in report["findings"]}
        found = [finding for finding in report["findings"] if finding["status"] == "fault"]
        assert text.status == result.status == (not report["ok"]) == bool(found)
        assert all(f["detail"] in text.out and f["remedy"] in text.out for f in found)
        return [f["detail"] for f in found]

    return examine


def test_doctor_finds_no_fault_in_lacking_a_gpu(faults):
    assert faults() == []


@pytest.mark.parametrize(
    ("name", "message"), [("bad", "ZeroDivisionError"), ("max_pool", "name of the built-in op")]
)
def test_doctor_names_a_faulty_plugin(faults, install, name, message):
    install("broken", "1 / 0", ops=[name])
    (fault,) = faults()
    assert re.search(f"broken 1.0 .*{message}", fault)


@pytest.mark.parametrize("build", ["baseline"], indirect=True)
def test_doctor_explains_a_bad_opdeck_cpu(faults, build):
    builds.select_build("sse9")
    (fault,) = faults()
    assert "OPDECK_CPU is 'sse9'" in fault


@pytest.mark.parametrize(("system", "name"), [("Windows", "Windows"), ("Darwin", "macOS")])
def test_doctor_offers_no_remedy_that_the_system_lacks(run, monkeypatch, system, name):
    monkeypatch.setattr(platform, "system", lambda: system)
    found = {f["topic"]: f for f in json.loads(run("doctor --json").out)["findings"]}
    assert found["emulator"]["detail"].endswith(f"runs only on Linux, and this is {name}")
    assert found["emulator"]["remedy"] is None
    assert ("has no CUDA" in found["gpu"]["detail"]) == (name == "macOS")


@pytest.mark.skipif(not EMULATES, reason="needs g++")
def test_doctor_sees_that_the_compiler_is_for_another_processor(run, monkeypatch):
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    monkeypatch.setattr(platform, "machine", lambda: other)
    assert f"needs g++ 12 or later for {other} on the PATH, but" in run("doctor").out


def test_doctor_says_when_a_faster_build_was_left_out(run, monkeypatch):
    monkeypatch.setattr(builds.runtime, "supported_builds", lambda: [*BUILDS, "faster"])
    assert "reinstall with OPDECK_BUILDS unset" in run("doctor").out


# demo

SHADES = np.arange(35).reshape(5, 7) / 34  # Odd sizes, which no 2 x 2 window fits evenly.
BYTES = np.uint8(np.rint(255 * SHADES))


def save_photograph(kind):
    """Save SHADES as photo.png in one of the ways that cameras and editors do."""
    exif, pixels = Image.Exif(), BYTES
    if kind == "16-bit":
        pixels = np.uint16(np.rint(65535 * SHADES))
    elif kind == "RGBA":  # Black, through which a white page shows.
        pixels = np.dstack([0 * BYTES] * 3 + [255 - BYTES])
    elif kind == "rotated":
        exif[ExifTags.Base.Orientation], pixels = 6, np.rot90(np.dstack([BYTES] * 3))
    Image.fromarray(pixels).save("photo.png", exif=exif)


def test_demo_runs_each_op_on_the_sample_photograph_and_draws_a_picture(run):
    result = run("demo")
    assert result.status == 0
    aligns = "roi_max_align", "roi_average_align", "roi_align_rotated"
    for name in (*aligns, "max_pool", "max_unpool", "unpool"):
        assert re.search(f"^{name} .* ms", result.out, re.MULTILINE)
    with Image.open("opdeck-demo.png") as drawn:
        assert len(drawn.getcolors(2**24)) > 1000


@pytest.mark.parametrize("kind", ["grey", "16-bit", "RGBA", "rotated"])
def test_demo_takes_any_kind_of_photograph(run, tmp_path, kind):
    save_photograph(kind)
    assert_allclose(picture.load(tmp_path / "photo.png"), np.dstack([SHADES] * 3), atol=1 / 255)
    result = run("demo photo.png --box 1,1,6.5,9 --output result.png")
    assert result.status == 0
    assert result.out.startswith("A 7x5 photograph")
    assert (tmp_path / "result.png").exists()


@pytest.mark.parametrize(("given", "written"), [("result", "result.png"), ("a.b.JPG", "a.b.JPG")])
def test_demo_takes_a_negative_box_and_names_the_file_that_it_wrote(run, tmp_path, given, written):
    save_photograph("grey")
    result = run(f"demo photo.png --box -10,-.5,50,50 --output {given}")
    assert result.out.endswith(f"Wrote {written}\n")
    assert {path.name for path in tmp_path.iterdir()} == {"photo.png", written}


@pytest.mark.parametrize("box", ["3,2.5,40,61", "-30,-41,70,150", "0,0,50,2001"])
def test_demo_works_in_bands_shows_progress_and_gets_the_same_images(run, monkeypatch, rng, box):
    Image.fromarray(rng.integers(0, 256, (71, 45, 3), np.uint8)).save("photo.png")
    drawn = []
    monkeypatch.setattr(picture, "draw", lambda photo, box, images, path: drawn.append(images))
    run(f"demo photo.png --box {box}")
    monkeypatch.setattr("opdeck.cli.demo._BAND", 1000)
    assert re.search(r"pooling: .* 0/4", run(f"demo photo.png --box {box}").err)
    whole, banded = drawn
    for name, image in whole.items():
        assert_allclose(banded[name], image, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("missing.png", 1, "missing.png"),
        ("notes.txt", 1, "notes.txt"),
        ("cut.png", 1, "truncated"),
        ("photo.png --box 1,2,3", 2, "is not x1,y1,x2,y2"),
        ("photo.png --box 3,0,1,2", 2, "x1 < x2"),
        ("photo.png --box 0,0,inf,2", 2, "is not x1,y1,x2,y2"),
        ("photo.png --box 7,0,9,2", 1, "misses the photograph, which is 7 wide and 5 high"),
        ("photo.png --box 0,0,1e9,2", 1, "at most 2**24"),
        ("photo.png --output photo.png", 1, "is the photograph itself"),
        ("photo.png --output photo", 1, "photo.png is the photograph itself"),
        ("photo.png --output ./photo.", 1, "photo.png is the photograph itself"),
        ("photo.png --output symbolic", 1, "symbolic.png is the photograph itself"),
        ("symbolic.png --output hard.png", 1, "hard.png is the photograph itself"),
        ("photo.png --output result.txt", 1, "result.txt must end in one of"),
        ("photo.png --box -9,-9,-1,-1", 1, "misses the photograph"),
        ("photo.png --output nowhere/result.png", 1, "nowhere"),
    ],
)
def test_demo_refuses_bad_input_and_writes_nothing(run, tmp_path, arguments, status, message):
    save_photograph("grey")
    (tmp_path / "notes.txt").write_text("no picture")
    (tmp_path / "symbolic.png").symlink_to("photo.png")
    (tmp_path / "hard.png").hardlink_to("photo.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "photo.png").read_bytes()[:-40])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run(f"demo {arguments}")
    assert result.status == status
    assert message in result.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_demo_names_the_extra_that_it_lacks(run, monkeypatch):
    monkeypatch.delattr(opdeck.cli, "picture")
    monkeypatch.delitem(sys.modules, "opdeck.cli.picture")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run("demo")
    assert result.status == 1
    assert "extra 'demo'" in result.err
