"""Private names of torch and of Triton stay in one module each, and a missing one costs no more than it must."""

import ast
import json
import re
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise._comm import overlap
from spanwise._runtime import torch_private
from spanwise._runtime.versions import triton_is_older
from tests.platform.toolchains import run_python

SOURCE = Path(sw.__file__).parent
HOMES = {SOURCE / "_runtime" / "torch_private.py", SOURCE / "_runtime" / "triton_private.py"}
PUBLIC_TRITON = ("triton", "triton.language", "triton.runtime", "triton.tools.tensor_descriptor")
# Those of NamedTuple, os, Paddle and Transformers.
OF_OTHER_LIBRARIES = {"_asdict", "_fields", "_make", "_replace", "_exit", "_is_initialized", "_attn_implementation"}
# What a model of Transformers declares of itself. Without it, no graph is captured by default.
OF_OTHER_LIBRARIES |= {"_can_compile_fullgraph"}
# vLLM's `AttentionLayer` protocol, which it offers to back ends.
OF_OTHER_LIBRARIES |= {"_k_scale", "_v_scale"}


def is_private(name):
    return bool(re.match(r"_[^_]", name))


def is_private_path(path):
    root, *rest = re.split(r"[.:]", path)
    if root == "triton" and {"experimental", "extra", "backends", "compiler", "core"} & set(rest):
        return True
    return root in ("torch", "triton") and any(map(is_private, rest))


def names_defined(tree):
    """Whatever a module gives a name to, but not the attributes that it sets on other objects."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def private_uses(tree, ours):
    """An object's type is not known, so any private attribute counts unless Spanwise has one of that name."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                module = getattr(node, "module", None)
                path = imported[alias.asname or alias.name] = f"{module}.{alias.name}" if module else alias.name
                if is_private_path(path) or (path.startswith("triton") and (module or path) not in PUBLIC_TRITON):
                    yield node.lineno, path
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            is_theirs = root in imported and "(" not in rest and is_private_path(f"{imported[root]}.{rest}")
            if is_theirs or (is_private(node.attr) and node.attr not in ours):
                yield node.lineno, ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            if isinstance(name := getattr(node.args[1], "value", None), str) and is_private(name) and name not in ours:
                yield node.lineno, name
        elif isinstance(node, ast.Constant) and is_private_path(str(node.value).partition(" ")[0]):
            yield node.lineno, node.value


@pytest.fixture(scope="module")
def trees():
    return {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py") if path not in HOMES}


@pytest.fixture(scope="module")
def ours(trees):
    return {name for tree in trees.values() for name in names_defined(tree)} | OF_OTHER_LIBRARIES


def test_private_names_are_in_their_two_modules(trees, ours):
    uses = [(path, *use) for path, tree in trees.items() for use in private_uses(tree, ours)]
    assert not [f"{path.relative_to(SOURCE)}:{line}: {name}" for path, line, name in uses]


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch._C._functorch import get_unwrapped",
        "import torch; torch._int_mm(x, w)",
        "import torch.distributed as dist; dist._plan",
        "group._get_backend(device)",
        "options._timeout = 1",
        "x._version",
        "getattr(options, '_timeout', None)",
        "importlib.import_module('torch.distributed._symmetric_memory')",
        "from triton.experimental import gluon",
        "from triton.runtime.jit import DependenciesFinder",
        "import triton.language as tl; tl.extra.cuda.globaltimer()",
    ],
)
def test_the_search_finds(source, ours):
    assert list(private_uses(ast.parse(source), ours))


FUNCTORCH, INTERPRETERS = "torch._C._functorch", "torch._functorch.pyfunctorch"
C10D, GROUP = "torch.distributed.distributed_c10d", "torch.distributed.ProcessGroup"
STACK, LEVEL = f"{FUNCTORCH}.get_interpreter_stack", "torch.autograd.forward_ad._current_level"
KEYS = [f"torch._C.DispatchKey.{name}" for name in ("BackendSelect", "AutocastCUDA")]
EAGER = ["_dispatch_keys", "_dispatch_tls_local_include_set", "_is_any_autocast_enabled", "DispatchKeySet"]
EAGER += ["_dynamo.eval_frame.get_eval_frame_callback", "_autograd._profiler_enabled", "DispatchKeySet.raw_repr"]
EAGER = [f"torch._C.{name}" for name in (*EAGER, "_dynamo.guards._empty_strided_cpu")] + KEYS
UNWRAPPING = [f"{FUNCTORCH}.{name}" for name in ("get_unwrapped", "maybe_get_level")]
UNWRAPPING += [f"{INTERPRETERS}.retrieve_current_functorch_interpreter", f"{INTERPRETERS}.FuncTorchInterpreter.lower"]
PYTREE = [f"torch.utils._pytree.{name}" for name in ("register_pytree_node", "SequenceKey")]
SHARED = ["get_backend", "rendezvous", "_SymmetricMemory.empty_strided_p2p", "_SymmetricMemory.get_buffer"]
JOINING = [f"{GROUP}.{name}" for name in ("_set_default_backend", "_register_backend", "_set_group_name")]
JOINING += [f"{C10D}._register_process_group", f"{C10D}._world.pg_backend_config"]
NAMED = object()

# (the check, the hidden names, how many warnings it gives, its error). Together, the messages give every name.
COSTS = [
    ("transformed", [], 0, None),
    ("eager", EAGER, 1, None),
    ("eager", EAGER[:1], 1, None),
    ("forward_mode", [LEVEL], 1, "TypeError: x has a forward-mode tangent"),
    ("transformed", [STACK, LEVEL], 2, None),
    ("transformed", [f"{FUNCTORCH}.TransformType.Grad", f"{FUNCTORCH}.CInterpreter.key"], 1, None),
    ("forward_mode", [STACK], 1, NAMED),
    ("forward_mode", UNWRAPPING, 0, NAMED),
    *(("eager", [name], 1, None) for name in PYTREE),
    ("pipelined", ["torch.distributed.pipelining.microbatch._Replicate"], 0, NAMED),
    ("overwritten", ["torch.Tensor._version"], 1, "ValueError: mask is not bound"),
    ("stored", ["torch.serialization._legacy_load"], 1, None),
    ("device_assertion", ["torch._assert_async"], 0, NAMED),
    ("int8_on_a_gpu", ["torch._int_mm"], 1, None),
    ("decoded", ["torch._scaled_dot_product_flash_attention_for_cpu"], 1, None),
    ("named_group", [f"{C10D}._resolve_process_group"], 1, None),
    *(("hccl_name", [name], 0, NAMED) for name in (f"{C10D}._world.pg_group_ranks", f"{GROUP}._device_types")),
    ("timeout", [f"{GROUP}._get_backend", "torch._C._distributed_c10d.Backend.Options._timeout"], 1, None),
    ("peer_memory", [f"torch.distributed._symmetric_memory.{name}" for name in SHARED], 0, NAMED),
    ("paddle_group", JOINING, 0, NAMED),
]
WHILE_COMPILING = "compiled=" + ",".join([*EAGER, STACK, LEVEL, *UNWRAPPING, *PYTREE, "torch.Tensor._version"])


@pytest.fixture(scope="module")
def outcomes():
    arguments = [f"{check}={','.join(names)}" for check, names, *_ in COSTS]
    done = run_python("-m", "tests.platform.hidden_names", *arguments, WHILE_COMPILING, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    return {key: value for line in done.stdout.splitlines() for key, value in json.loads(line).items()}


@pytest.mark.slow
@pytest.mark.parametrize(("check", "names", "count", "expected"), COSTS, ids=[each[0] for each in COSTS])
def test_a_missing_name_costs_a_warning_or_one_call(outcomes, check, names, count, expected):
    warned, error = outcomes[f"{check}={','.join(names)}"]
    assert len(warned) == count and all(text.startswith("spanwise is using") for text in warned), warned
    if expected is NAMED:
        assert all(name in error for name in names), error
    else:
        assert error is None if expected is None else error.startswith(expected), error
        assert all(name in " ".join(warned) for name in names), warned


@pytest.mark.slow
def test_a_call_compiles_whole_without_them(outcomes):
    assert outcomes[WHILE_COMPILING][1] is None


def test_this_torch_has_them_all():
    absent = torch_private.lacking(*vars(torch_private).values())
    names = [*torch_private.missing, *(() if absent is None else absent.names)]
    assert [name for name in names if "NCCL" not in name or torch.distributed.is_nccl_available()] == []
    assert all(torch_private.symmetric_memory())


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_module_has_hooks_only_once_it_is_given_one(register):
    module = torch.nn.Identity()
    assert not torch_private.may_have_forward_hooks(module)
    getattr(module, register)(print)
    assert torch_private.may_have_forward_hooks(module)


def test_the_mark_of_a_constant_result_is_pytorchs():
    marked = [mark(lambda: 0) for mark in (torch_private.assume_constant_result, torch.compiler.assume_constant_result)]
    assert vars(marked[0]) == vars(marked[1])


@pytest.mark.parametrize("name", ["backend_of", "timeout_in", "set_first_timeout", "set_timeout", "coalesced"])
def test_a_rank_that_cannot_make_a_communicator_keeps_all_from_making_one(monkeypatch, name):
    monkeypatch.setattr(torch_private, name, torch_private.Missing(f"torch.{name}"))
    link = types.SimpleNamespace(backends={"cuda": "nccl"}, device=torch.device("cuda"))
    link.gather = mock.Mock(side_effect=lambda own: torch.stack([torch.full_like(own, 8), own]))
    with (
        mock.patch.object(torch, "tensor", lambda values, device: torch.as_tensor(values)),
        pytest.warns(RuntimeWarning, match=f"is using the group's own communicator.*torch.{name}"),
    ):
        assert overlap.overlapping(link, 8) is link
    assert link.gather.call_args.args[0][0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "kernel", "causes"),
    [
        (["warpgroup_mma"], "triton", ["a 'hopper' kernel for attention cannot be built: .*warpgroup_mma"]),
        (["TensorDescriptor"], "triton", ["a 'hopper' kernel for attention cannot be built: .*TensorDescriptor"]),
        (["specialize", "DependenciesFinder"], "hopper", ["cache keys.*DependenciesFinder", "native_specialize_impl"]),
    ],
)
def test_a_missing_name_of_tritons_costs_one_back_end_or_only_speed(names, kernel, causes):
    pytest.importorskip("triton")
    done = run_python("-m", "tests.platform.hidden_triton_names", *names, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
    launched, warned = json.loads(done.stdout.splitlines()[-1])
    assert launched == [f"spanwise.attention._{kernel}._forward"] * 3
    if not triton_is_older("3.8"):
        causes = [cause for cause in causes if "DependenciesFinder" not in cause]
    assert len(warned) == len(causes) and all(map(re.search, causes, warned)), warned
