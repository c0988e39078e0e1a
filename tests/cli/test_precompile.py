import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from spanwise.cli._main import main
from spanwise.platform._devices import cuda_arch
from tests.platform.toolchains import old_ptxas, run_python, write_broken_ptxas

PTXAS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")
SKIPPED = "sm_100: skipped, as ptxas is 12.6, and sm_100 needs 12.8 or newer"


@pytest.fixture(autouse=True)
def nothing_disabled(monkeypatch):
    for name in ("SPANWISE_DISABLE_ARCH", "FLASH_MLA_DISABLE_SM100"):
        monkeypatch.delenv(name, raising=False)


def precompile(cache, *arguments, **variables):
    return run_python("-m", "spanwise", "precompile", "--jobs", 1, *arguments, TRITON_CACHE_DIR=cache, **variables)


@pytest.mark.slow
def test_cuda_12_6_skips_sm_100_and_builds_the_rest(tmp_path):
    done = precompile(tmp_path, "--arch", "80,90,100", "--only", "exchange", **dict.fromkeys(PTXAS, old_ptxas()))
    assert done.returncode == 0, done.stderr[-3000:]
    assert [line.startswith(SKIPPED) for line in done.stdout.splitlines() if "sm_100:" in line] == [True]
    assert "2/2" in done.stderr and f"The kernels are in {tmp_path}" in done.stdout
    built = {json.loads(path.read_text())["target"]["arch"] for path in tmp_path.glob("*/exchange_kernel.json")}
    assert built == {80, 90}


@pytest.mark.slow
def test_hadamard_is_built_at_the_widths_that_are_asked_for(tmp_path, capsys):
    done = precompile(tmp_path, "--arch", "90", "--only", "hadamard", "--dtype", "float16", "--width", "20,128")
    # Only the second has blocks of 128, whose scales are rounded in two ways.
    assert done.returncode == 0 and "sm_90: 4 kernels are ready" in done.stdout, done.stderr[-3000:]
    with pytest.raises(SystemExit):
        main(["precompile", "--width", "128,172"])
    assert "takes widths that have a Hadamard matrix, such as 128,14336, not '172'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "variables", "status", "line"),
    [
        ([], {}, 0, SKIPPED),
        (["--strict"], {}, 1, SKIPPED),
        (["--strict"], {"SPANWISE_DISABLE_ARCH": "86,100"}, 0, "sm_100: skipped, as SPANWISE_DISABLE_ARCH asks"),
        (["--strict"], {"FLASH_MLA_DISABLE_SM100": "1"}, 0, "sm_100: skipped, as FLASH_MLA_DISABLE_SM100 asks"),
        (["--strict"], {"FLASH_MLA_DISABLE_SM100": "0"}, 1, SKIPPED),
    ],
)
def test_a_dry_run_prints_the_decisions(monkeypatch, capsys, tmp_path, options, variables, status, line):
    for name, value in {**dict.fromkeys(PTXAS, old_ptxas()), "TRITON_CACHE_DIR": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    assert main(["precompile", "--arch", "8.0;sm_90a, 100,90", "--dry-run", *options]) == status
    *built, skipped = capsys.readouterr().out.splitlines()
    assert built == [f"sm_{arch}: to build with ptxas 12.6" for arch in (80, 90)] and skipped.startswith(line)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_kernel_that_fails_to_build_fails_the_command(tmp_path):
    broken = dict.fromkeys(PTXAS, write_broken_ptxas(tmp_path))
    done = precompile(tmp_path, "--arch", "80", "--only", "exchange", **broken)
    assert done.returncode == 1 and "sm_80: FAILED exchange: PTXASError: ptxas fatal: no" in done.stdout
    assert len(done.stdout.splitlines()) < 6
    assert done.stdout.endswith("sm_80: nothing was built, and 1 calls failed\n")


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "is_compiling", "status"),
    [(press_ctrl_c, False, 130), (press_ctrl_c, True, 130), (subprocess.Popen.kill, True, -signal.SIGKILL)],
)
def test_a_stopped_command_ends_at_once_with_its_workers(tmp_path, stop, is_compiling, status):
    """The whole build would take minutes."""
    process = subprocess.Popen(
        [sys.executable, "-m", "spanwise", "precompile", "--arch", "90", "--jobs", "1"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        # A test run in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        # The first child is multiprocessing's resource tracker.
        while len(psutil.Process(process.pid).children()) < 2 or (is_compiling and not any(tmp_path.iterdir())):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        stop(process)
        # The pipe stays open for as long as any worker lives.
        output = process.communicate(timeout=20)[0].decode()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == status and "Traceback" not in output and "kernels are" not in output, output


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["90", pytest.param("here", marks=pytest.mark.gpu)])
def test_first_calls_compile_nothing(tmp_path, arch):
    """The cache is filled with the GPU hidden."""
    number = cuda_arch("cuda") if arch == "here" else arch
    options = ["--dtype", "bfloat16", "--head-dim", 128, "--only", "attention,mla"]
    done = precompile(
        tmp_path, "--arch", number, *options, "--jobs", 8 if arch == "here" else 1, CUDA_VISIBLE_DEVICES=""
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    done = run_python("-m", "tests.platform.first_calls", arch, "mla", "attention", TRITON_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    seen = json.loads(done.stdout)
    assert seen["compiled"] == [] and {"forward_kernel", "attend_kernel", "append_kernel", "_plan_keys"} <= set(
        seen["cached"]
    )


@pytest.mark.slow
def test_first_sparse_calls_compile_nothing(tmp_path):
    options = ["--dtype", "bfloat16", "--head-dim", 64, "--group", 4, "--block", 64, "--only", "sparse"]
    done = precompile(tmp_path, "--arch", 90, *options, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    done = run_python("-m", "tests.platform.first_calls", 90, "sparse", TRITON_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    seen = json.loads(done.stdout)
    assert seen["compiled"] == [] and {"list_kernel", "backward_kernel", "by_blocks_kernel"} <= set(seen["cached"])


@pytest.mark.slow
def test_every_part_and_option_covers_the_variants_that_calls_need():
    cases = ("options", "ranks", "mla", "ragged-mla", "paged", "exchange", "hadamard", "collectives")
    cases += ("sparse", "sparse-ranks", "indexer", "indexer-ranks")
    done = run_python("-m", "tests.cli.variants", *cases, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert all(report[case]["needed"] for case in cases), report
    assert {case: report[case]["missing"] for case in cases} == {case: [] for case in cases}


@pytest.mark.parametrize(
    ("arguments", "variable", "cause"),
    [
        (["--arch", "75"], "", "--arch has '75', and takes 80, 86"),
        (["--arch", ""], "", "--arch is empty"),
        (["--arch", "80"], "blackwell", "SPANWISE_DISABLE_ARCH has 'blackwell'"),
        ([], "", "there is no GPU here"),
    ],
)
def test_a_mistake_is_one_line(monkeypatch, capsys, arguments, variable, cause):
    monkeypatch.setenv("SPANWISE_DISABLE_ARCH", variable)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["precompile", *arguments]) == 1
    assert [cause in line for line in capsys.readouterr().err.splitlines()] == [True]


@pytest.mark.parametrize(
    "option",
    ["--dtype=int8", "--head-dim=513", "--head-dim=1/2/3", "--with=rope", "--only=", "--group=8,0", "--block=1,"],
)
def test_a_bad_option_is_named(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["precompile", option])
    assert f"argument {option.split('=')[0]}:" in capsys.readouterr().err
