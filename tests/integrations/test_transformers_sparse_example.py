import re
import runpy
from pathlib import Path

import pytest

from tests.integrations.sparse_models import needs_a_new_release

pytestmark = needs_a_new_release
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_indexer.py"


def run(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, *arguments])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


@pytest.mark.slow
def test_the_share_that_the_indexer_captures_rises(monkeypatch, capsys):
    run(monkeypatch, "--steps", "20")
    pattern = r"(dense|sparse) +\d+ +loss (\S+) +captured (\S+)% .* the best (\S+)%"
    lines = [(stage, *map(float, numbers)) for stage, *numbers in re.findall(pattern, capsys.readouterr().out)]
    stages, losses, shares, best = zip(*lines, strict=True)
    assert stages == ("dense",) * 5 + ("sparse",) * 4
    missed = [most - share for share, most in zip(shares, best, strict=True)]
    assert min(missed) >= 0 and max(missed[4], missed[-1]) < missed[0] / 3
    assert len(set(best[:5])) == 1, "the warm-up must leave the model's attention as it is"
    assert losses[-1] < losses[4] < losses[0]


def test_files_that_cannot_serve_are_named(monkeypatch, capsys, tmp_path):
    (tmp_path / "short").write_text("text")
    for name, message in (("absent", "cannot read"), ("short", "hold 4 bytes, and need at least 1280")):
        with pytest.raises(SystemExit):
            run(monkeypatch, str(tmp_path / name))
        assert message in capsys.readouterr().err
