import math
import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from tests.helpers import DEVICES

EXAMPLES = Path(__file__).parents[1] / "examples"
EXAMPLE = EXAMPLES / "train_packed.py"


def _losses(rank, device, strategy):
    """The whole script, but for making the group: `torchrun`'s store would listen on every interface."""
    sys.argv = [EXAMPLE.name, "--length", "701", "--steps", "6", "--strategy", strategy]
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.object(torch.cuda, "is_available", return_value=device == "cuda"),
        redirect_stdout(StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_train_packed_has_the_same_losses_on_1_2_and_4_ranks(rank_pool, device):
    runs = ((1, "auto"), (2, "auto"), (4, "ring"))
    one, *others = (rank_pool.run(_losses, n, device, how, device=device)[0] for n, how in runs)
    assert len(one) == 6 and one[-1] < one[0] - 1
    # On a GPU the model runs in bfloat16.
    assert others == [pytest.approx(one, rel=1e-5 if device == "cpu" else 5e-3)] * 2


def _mlp_losses(rank):
    return runpy.run_path(str(EXAMPLES / "sequence_parallel_mlp.py"))["train"](dist.group.WORLD, torch.device("cpu"))


@pytest.mark.slow
def test_the_sequence_parallel_mlp_learns_the_same_on_1_and_3_ranks(rank_pool):
    one, three = (rank_pool.run(_mlp_losses, n)[0] for n in (1, 3))
    assert one[-1] < one[0] / 2 and three == pytest.approx(one, rel=1e-4)


def _diverge(rank):
    sgd = torch.optim.SGD
    with mock.patch.multiple(torch.optim, **dict.fromkeys(("SGD", "AdamW"), lambda weights, lr: sgd(weights, 1e30))):
        with pytest.raises(SystemExit, match="training diverged"):
            _mlp_losses(rank)
        with pytest.raises(SystemExit, match="training diverged"):
            _losses(rank, "cpu", "auto")


@pytest.mark.slow
def test_training_that_diverges_stops_with_an_error(rank_pool):
    rank_pool.run(_diverge, 1)


def _decode_a_layer(rank):
    """The whole script, as in `_losses`."""
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0),
        redirect_stdout(StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLES / "tensor_parallel_decode.py"), run_name="__main__")
    return output.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_tensor_parallel_layer_equals_one_device(rank_pool, size):
    printed = rank_pool.run(_decode_a_layer, size)[0]
    assert float(re.search(rf"{size} ranks differ from one device by at most (\S+)", printed)[1]) < 2e-5


def _decode_without_summing(rank):
    fused = sw.all_reduce_rms_norm
    alone = mock.patch.object(sw, "all_reduce_rms_norm", lambda *args, eps: fused(*args[:-1], None, eps=eps))
    with alone, pytest.raises(SystemExit, match="do not equal one device"):
        _decode_a_layer(rank)


@pytest.mark.slow
def test_the_tensor_parallel_layer_notices_a_missing_sum(rank_pool):
    rank_pool.run(_decode_without_summing, 2)


@pytest.mark.parametrize("name", ["sequence_parallel_mlp.py", "tensor_parallel_decode.py"])
@pytest.mark.parametrize(
    ("variables", "message"),
    [({}, "start this with torchrun"), ({"LOCAL_RANK": "0", "WORLD_SIZE": "5"}, "5 ranks cannot share")],
)
def test_an_example_for_several_ranks_says_how_to_start_it(name, variables, message):
    with mock.patch.dict("os.environ", variables), pytest.raises(SystemExit, match=message):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 1e-5), (True, 5e-2)])
def test_the_absorbed_layer_equals_transformers(device, fp8, tolerance):
    pytest.importorskip("transformers")
    compare = runpy.run_path(str(EXAMPLES / "deepseek_decode.py"))["compare"]
    assert compare(torch.device(device), fp8) < tolerance


def test_the_absorbed_layers_comparison_does_not_hide_nan():
    pytest.importorskip("transformers")
    compare = runpy.run_path(str(EXAMPLES / "deepseek_decode.py"))["compare"]
    with mock.patch.object(sw, "mla_decode", lambda q, *args, **options: (q[..., :512] * torch.nan, None)):
        assert math.isnan(compare(torch.device("cpu"), False))
