import io
import os
import re
import subprocess
import sys
from itertools import islice

import pytest
import torch
from PIL import Image

from spanwise.cli import _demo
from spanwise.cli._corpus import pack
from spanwise.cli._main import main


@pytest.mark.slow
def test_demo_learns_real_text_and_agrees_with_pytorch(capsys):
    assert main(["demo", "--steps", "8"]) == 0
    output, progress = capsys.readouterr()
    on_gpu = torch.cuda.is_available()
    backend = "torch" if not on_gpu else "hopper" if torch.cuda.get_device_capability() == (9, 0) else "triton"
    assert f"back end   {backend}," in output and "██" in output and "training" in progress
    first, last = map(float, re.search(r"loss +(\S+) -> (\S+)", output).groups())
    assert last < first - 1
    assert float(re.search(r"differ by (\S+)", output)[1]) < (1e-2 if on_gpu else 1e-5)
    assert re.search(r"[\d,]+ tokens a second", output) and re.search(r"speed-up +[\d.]+x", output)


@pytest.mark.slow
def test_demo_on_ranks_trains_as_on_one(capsys):
    losses = []
    for ranks in "13":
        assert main(["demo", "--steps", "3", "--ranks", ranks]) == 0
        output = capsys.readouterr().out
        losses.append([float(x) for x in re.search(r"loss +(\S+) -> (\S+)", output).groups()])
    assert losses[1] == pytest.approx(losses[0], abs=0.05 if torch.cuda.is_available() else 0.011)
    assert "ranks      3 processes" in output and "keys sent" in output
    assert float(re.search(r"differ by (\S+)", output)[1]) < (1e-2 if torch.cuda.is_available() else 1e-5)


@pytest.mark.parametrize("command", ["demo", "show"])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["missing", "good"], "No such file"),
        ([".", "good"], "Is a directory"),
        (["empty"], "is empty"),
        (["byte", "empty"], "one byte, and no other file"),
    ],
)
def test_a_bad_file_gets_one_line(command, names, cause, tmp_path, capsys):
    for file, content in (("good", b"some text"), ("empty", b""), ("byte", b"x")):
        (tmp_path / file).write_bytes(content)
    assert main([command, *(str(tmp_path / name) for name in names)]) == 1
    output, error = capsys.readouterr()
    assert not output and error.count("\n") == 1 and cause in error and str(tmp_path / names[0]) in error


@pytest.mark.parametrize("command", [["demo", "--steps", "1"], ["show"]])
def test_an_empty_file_is_skipped_with_a_note(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_demo, "_CPU_SETUP", _demo._CPU_SETUP._replace(length=256))
    for file, content in (("a.txt", b"some text"), ("__init__.py", b""), ("byte", b"x")):
        (tmp_path / file).write_bytes(content)
    results = []
    for files in (["a.txt"], ["a.txt", "__init__.py", "byte"]):
        assert main([*command, *files]) == 0
        output, error = capsys.readouterr()
        results.append((output.partition("back end")[0], re.findall(".*skipped", error)))
    notes = ["__init__.py is empty, and is skipped", "byte has only one byte, and is skipped"]
    assert results[0][1] == [] and results[1] == (results[0][0], notes)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["show", "demo", "--help"])
def test_a_pipe_with_no_reader_ends_a_command_in_silence(command, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONUNBUFFERED": ""}
    with open(writer, "wb") as pipe:
        options = {"stdout": pipe, "stderr": subprocess.PIPE, "cwd": tmp_path, "env": environment, "timeout": 300}
        done = subprocess.run([sys.executable, "-m", "spanwise", command], **options)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_gets_one_line(tmp_path, monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", full)
        assert main(["show", "-o", str(tmp_path / "a.png")]) == 1
    assert capsys.readouterr().err == "spanwise: [Errno 28] No space left on device\n"


def test_packing_fills_every_row_and_loses_no_byte():
    documents = [bytes(range(90)), bytes(range(90, 93)), bytes(range(93, 200))]
    rows = list(islice(pack(documents, 40), 5))
    assert [sum(map(len, row)) for row in rows] == [40] * 5
    assert sorted(b"".join(piece for row in rows for piece in row)) == list(range(200))


def test_show_saves_the_mask(tmp_path, capsys):
    assert main(["show", "--mask", "causal", "--length", "100000", "-o", str(tmp_path / "a.png")]) == 0
    assert "50.0% visible" in capsys.readouterr().out
    with Image.open(tmp_path / "a.png") as picture:
        assert (picture.getpixel((100, 400)), picture.getpixel((400, 100))) == ((31, 95, 191), (236, 239, 244))


def test_show_draws_who_holds_what(tmp_path, capsys):
    assert main(["show", "--mask", "full", "--length", "720", "--ranks", "3", "-o", str(tmp_path / "a.png")]) == 0
    output = capsys.readouterr().out
    assert "0" * 24 + "1" * 24 + "2" * 24 in output and "1.00x the mean work, and 100% of" in output
    assert re.findall(r"(\d) +240 +33.3% +480 +480", output) == ["0", "1", "2"]
    with Image.open(tmp_path / "a.png") as picture:
        assert len({picture.getpixel((300, y)) for y in range(40, 540)}) == 3


def test_show_draws_the_nodes(tmp_path, capsys):
    options = ["--mask", "full", "--length", "720", "--ranks", "4", "--node-size", "2"]
    assert main(["show", *options, "-o", str(tmp_path / "a.png")]) == 0
    output = capsys.readouterr().out
    assert f"On which node of 2 ranks:\n{'0' * 36}{'1' * 36}" in output and "; 720 cross between nodes" in output
    assert re.findall(r"540 +540 +(\d) +180", output) == ["0", "0", "1", "1"]
    with Image.open(tmp_path / "a.png") as picture:
        assert len({picture.getpixel((8, y)) for y in range(40, 540)}) == 2


def test_show_packs_files_in_any_encoding(tmp_path, capsys):
    (tmp_path / "text").write_bytes("né\r\n".encode("utf-16"))
    assert main(["show", str(tmp_path / "text"), "--length", "40", "-o", str(tmp_path / "a.png")]) == 0
    assert "13.8% visible" in capsys.readouterr().out  # Four documents of 10 bytes.


def test_show_draws_on_an_ascii_terminal(tmp_path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    assert main(["show", "--mask", "causal", "--length", "2400", "-o", str(tmp_path / "a.png")]) == 0
    assert terminal.buffer.getvalue().splitlines()[2] == b"##++" + b".." * 22


@pytest.mark.parametrize(("output", "cause"), [("a.txt", "picture format"), ("absent/a.png", "No such file")])
def test_show_says_why_it_cannot_save(output, cause, tmp_path, capsys):
    assert main(["show", "-o", str(tmp_path / output)]) == 1
    assert cause in capsys.readouterr().err
