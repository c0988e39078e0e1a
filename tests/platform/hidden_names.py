"""Hides private names from Spanwise, though not from their own library, and prints what each one costs.

    python -m tests.platform.hidden_names CHECK=NAME[,NAME]...

Each argument gets a forked process, which imports Spanwise anew, and prints the check's warnings and error as JSON.
"""

import importlib
import io
import json
import multiprocessing
import pkgutil
import sys
import types
import warnings

import torch
import torch.distributed as dist
from torch.func import grad, jvp, vmap
from torch.nn.functional import scaled_dot_product_attention

X = torch.linspace(-1, 1, 96).view(1, 6, 2, 8).sin()


def plain(x):
    return scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)


def eager(sw):
    x, mask = X.clone().requires_grad_(), sw.masks.causal(6)
    for _ in range(2):
        out, expected = sw.attention(x, x, x, mask), plain(x)
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (out, expected)))


def transformed(sw):
    def ours(x):
        return sw.merge(*zip(sw.attention(x, x, x, causal=True, return_lse=True), strict=True))[0]

    eager(sw)
    expected = grad(lambda x: plain(x).sum())(X)
    torch.testing.assert_close(ours(X), plain(X))
    torch.testing.assert_close(vmap(grad(lambda x: ours(x).sum()))(X[None])[0], expected)


def forward_mode(sw):
    transformed(sw)
    jvp(vmap(sw.hadamard), (X,), (X,))


def compiled(sw):
    torch.testing.assert_close(
        torch.compile(lambda x: sw.attention(x, x, x, sw.masks.causal(6)), fullgraph=True, backend="eager")(X), plain(X)
    )


def device_assertion(sw):
    sw._runtime.torch_private.assert_async(torch.tensor(True), "it holds")


def overwritten(sw):
    mask = sw.masks.causal(6)
    placement = sw.place(mask, None)
    torch.testing.assert_close(sw.attention(X, X, X, mask, placement=placement), plain(X))
    mask._plan.data.copy_(sw.masks.window(6, 1)._plan.data)
    sw.attention(X, X, X, mask, placement=placement)


def stored(sw):
    torch.save(sw.masks.causal(6), file := io.BytesIO())
    torch.testing.assert_close(sw.attention(X, X, X, torch.load(io.BytesIO(file.getvalue()))), plain(X))


def pipelined(sw):
    torch.utils._pytree.tree_map(lambda _: type("TensorChunkSpec", (), {})(), sw.masks.causal(6))


def int8_on_a_gpu(sw):
    assert not sw.collectives._product._has_integer_product(torch.device("cuda"))


def decoded(sw):
    out, _ = sw.paged_attention(X[:, -1:], X, X, torch.tensor([[0]]), torch.tensor([6]))
    torch.testing.assert_close(out, plain(X)[:, -1:])


def one_rank():
    dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    return dist.group.WORLD


def named_group(sw):
    assert sw._comm.group._group_named(one_rank().group_name) is dist.group.WORLD


def hccl_name(sw):
    one_rank()
    sw.compat.torch_npu.npu_all_gather_base_mm(X[0, 0], X[0, 0].T, "a communicator", 1)


def timeout(sw):
    assert sw._comm.link.timeout_of(one_rank(), X.device) == dist.default_pg_timeout


def peer_memory(sw):
    """The first step that needs it, in the form that tells every rank of a failure."""
    sw.collectives._setup._together(sw._comm.link.Link(), "it", lambda: sw._comm.group.allocate_shared(8, X.device))


def paddle_group(sw):
    """Rank 1 lacks the name. It raises only once it has told rank 0."""
    told = []

    def all_gather_object(shared, own, group):
        told.append(own)
        shared += [b"an id", own]

    sys.modules["paddle"] = types.SimpleNamespace(
        distributed=types.SimpleNamespace(all_gather_object=all_gather_object)
    )
    try:
        sw.compat._paddle_groups.as_torch_group(types.SimpleNamespace(id=0, rank=1, nranks=2))
    finally:
        assert "lacks" in told[0]


def hide(names):
    resolve = pkgutil.resolve_name

    def resolve_unless_hidden(name):
        if name.replace(":", ".") in names:
            raise AttributeError(name)
        return resolve(name)

    pkgutil.resolve_name = resolve_unless_hidden


def run(argument):
    check, _, names = argument.partition("=")
    hide(names.split(","))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "spanwise")
        sw, error = importlib.import_module("spanwise"), None
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            globals()[check](sw)
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
    warned = [str(each.message) for each in seen if str(each.message).startswith("spanwise")]
    print(json.dumps({argument: [warned, error]}), flush=True)


if __name__ == "__main__":
    # What every process would otherwise import for itself. The second registers a back end that opens no socket.
    for module in ("torch._dynamo", "torch.testing._internal.distributed.fake_pg"):
        importlib.import_module(module)
    for each in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=run, args=(each,))
        process.start()
        process.join()
