"""Every kernel compiles for its targets, uses their matrix units, fits their shared memory, and does not spill."""

import json
import os
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import pytest

from spanwise._runtime.versions import triton_is_older
from spanwise.platform._toolchain import ARCHITECTURES
from tests.compile_kernels import END, MLA_VARIANTS, TARGETS

HELPERS = {"plain": {"_plan_keys", "_plan_rows", "_sort_lines", "_row_stats_kernel", "survey_kernel"}}
HELPERS["everything"] = HELPERS["plain"] | {"_spread_kernel", "_collect_kernel"}
FEW_QUERIES = {"few_queries_kernel", "combine_kernel"}
DROPOUT = {"_dropout_tables_kernel"}
SPLIT_KV = {"attend_kernel", "combine_kernel", "append_kernel"}
ONE_PASS, TWO_PASSES = {"backward_kernel", "unpack_kernel"}, {"backward_kernel", "dq_kernel"}
EITHER, WIDE = ONE_PASS | TWO_PASSES, {"wide_backward_kernel", "dq_kernel"}

# LDL and STL in all of a Hopper kernel's main loops, under Triton 3.6, 3.7, 3.8 and 3.9. Any other kernel has none.
# The forward's loop also holds what runs once for an item.
KNOWN_SPILLS = {
    "backward_kernel 128 alibi": (49, 52, 52, 59),
    "backward_kernel 128 dropout": (0, 0, 0, 4),
    "backward_kernel 96 softcap": (0, 0, 0, 1),
    "dq_kernel 128 alibi": (5, 5, 0, 0),
    "dq_kernel 256 softcap": (3, 3, 5, 8),
    "dq_kernel 512": (9, 9, 9, 54),
    "forward_kernel 128 alibi": (0, 0, 0, 4),
    "forward_kernel 192": (0, 0, 0, 3),
    "forward_kernel 256 softcap": (26, 26, 26, 66),
    "forward_kernel 512": (1, 1, 1, 52),
    "forward_kernel 96 softcap": (0, 0, 0, 7),
    "wide_backward_kernel 512": (1, 1, 0, 17),
    "attend_kernel FP8, few heads": (1, 1, 0, 1),
    "attend_kernel many heads": (0, 0, 2, 53),
    "attend_kernel small pages": (0, 0, 1, 53),
    "attend_kernel everything": (0, 0, 4, 16),
    "attend_kernel plain FP8": (0, 0, 4, 18),
    "attend_kernel ragged": (0, 0, 1, 58),
    "attend_kernel ragged, plain FP8": (0, 0, 3, 16),
    "attend_kernel two lists": (0, 0, 0, 42),
    "attend_kernel two lists, 584 bytes": (0, 0, 0, 6),
    "attend_kernel two lists, 528 bytes": (0, 0, 0, 6),
    "attend_kernel 512 latent+options": (0, 0, 0, 44),
    "attend_kernel 576 latent": (0, 0, 0, 44),
    "backward_kernel 512 latent+options": (2, 4, 8, 23),
    "backward_kernel 576 latent": (0, 4, 6, 38),
    "backward_kernel 576 latent+deterministic+16": (2, 6, 6, 34),
    "attend_kernel paged 64 many": (2, 2, 0, 0),
    "attend_kernel paged 64 many+fp8": (0, 2, 2, 0),
    "attend_kernel paged 128 many": (2, 2, 0, 8),
    "attend_kernel paged 128 many+alibi": (6, 8, 6, 183),
    "attend_kernel paged 128 many+fp8": (0, 2, 2, 0),
    "attend_kernel paged 128 many+gather": (0, 0, 0, 2),
    "attend_kernel paged 128 many+options": (4, 4, 4, 25),
    "attend_kernel paged 256 few": (8, 4, 5, 5),
    "attend_kernel paged 256 few+fp8": (11, 10, 8, 10),
    "attend_kernel paged 256 many": (0, 7, 7, 0),
    "attend_kernel paged 256 many+fp8": (4, 8, 8, 2),
    "attend_kernel paged 256 many+gather": (2, 2, 2, 0),
}


def assert_no_new_spills(kernel, *words):
    label = " ".join(map(str, (kernel["name"], *words)))
    column = sum(not triton_is_older(version) for version in ("3.7", "3.8", "3.9"))
    known = KNOWN_SPILLS[label][column] if label in KNOWN_SPILLS else 0
    assert kernel["spills"], f"no main loop was found in {label}"
    assert sum(kernel["spills"]) <= known, f"the main loops of {label} spill {kernel['spills']}, up from {known} in all"


def shared_bytes(target):
    return 1024 * ARCHITECTURES[TARGETS[target]].shared_kib


@pytest.fixture(scope="module")
def compile_kernels():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, pipes = [sys.executable, "-m", "tests.compile_kernels"], {"stdin": PIPE, "stdout": PIPE, "stderr": STDOUT}

    def ask(*arguments):
        print(json.dumps(arguments), file=server.stdin, flush=True)
        lines = [server.stdout.readline()]
        while lines[-1] and not lines[-1].startswith(END):
            lines.append(server.stdout.readline())
        assert lines[-1] == f"{END}0\n", "".join(lines)[-3000:]
        kernels = [json.loads(line) for line in lines if line.startswith('{"name"')]
        by_name = {kernel["name"]: kernel for kernel in kernels}
        for kernel in kernels:
            # One that is built in several forms is judged on them all.
            joined = by_name[kernel["name"]]
            joined["shared"] = max(joined["shared"], kernel["shared"])
            joined["uses"] += [use for use in kernel["uses"] if use not in joined["uses"]]
            for counts in ("spills", "barriers"):
                joined[counts] = max(joined[counts], kernel[counts], key=sum)
        return by_name

    with Popen(command, env=environment, cwd=Path(__file__).parents[2], text=True, **pipes) as server:
        yield ask


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim", "variant"),
    [
        ("bfloat16", 128, 128, "plain"),
        ("float16", 256, 192, "everything+alibi"),
        ("float32", 256, 256, "plain"),
        ("bfloat16", 512, 512, "plain"),
    ],
)
def test_triton_kernels(compile_kernels, target, dtype, dim, v_dim, variant):
    kernels = compile_kernels(target, "triton", dtype, dim, v_dim, variant)
    helpers = HELPERS[variant.split("+")[0]] | (DROPOUT if "everything" in variant else set())
    for_few = FEW_QUERIES if (dtype, variant) == ("bfloat16", "plain") else set()
    assert set(kernels) == helpers | {"forward_kernel", "dq_kernel", "dkv_kernel"} | for_few
    for name, kernel in kernels.items():
        assert kernel["shared"] <= shared_bytes(target), name
        if name not in helpers | {"combine_kernel"} and dtype != "float32":
            assert {"mma", "mfma"} & set(kernel["uses"]), name


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dim", "v_dim"), [("sm_86", 256, 256), ("gfx942", 256, 256), ("sm_90", 72, 24)])
def test_few_queries_kernels_at_the_extremes(compile_kernels, target, dim, v_dim):
    kernel = compile_kernels(target, "triton", "float16", dim, v_dim, "forward")["few_queries_kernel"]
    assert kernel["shared"] <= shared_bytes(target) and "mixed swizzles" not in kernel["uses"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "v_dim", "variant"), [(24, 16, "unaligned"), (32, 32, "transposed"), (192, 64, "transposed")]
)
def test_no_kernel_has_the_pattern_that_ptxas_gets_wrong(compile_kernels, dim, v_dim, variant):
    kernels = compile_kernels("sm_90", "triton", "float16", dim, v_dim, variant)
    assert "wgmma" in kernels["dq_kernel"]["uses"]
    assert [name for name, kernel in kernels.items() if "mixed swizzles" in kernel["uses"]] == []


@pytest.mark.slow
def test_that_pattern_is_found_where_the_back_end_does_not_avoid_it(compile_kernels):
    kernels = compile_kernels("sm_90", "triton", "float16", 24, 16, "unaligned+unguarded")
    assert "mixed swizzles" in kernels["forward_kernel"]["uses"]


@pytest.mark.slow
def test_serialised_products_and_spills_are_found_in_a_kernel_that_lacks_registers(compile_kernels):
    kernel = compile_kernels("sm_90", "hopper", "bfloat16", 64, 64, "forward+starved")["forward_kernel"]
    assert "serialised products" in kernel["uses"]
    assert len(kernel["spills"]) == 1 and all(kernel["spills"])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "variant"),
    [
        ("bfloat16", "plain"),
        ("float16", "everything"),
        ("float32", "sparse"),
        ("bfloat16", "ragged, plain FP8"),
        ("bfloat16", "two lists, 584 bytes"),
    ],
)
def test_mla_kernels(compile_kernels, target, dtype, variant):
    kernels = compile_kernels(target, "mla triton", dtype, 576, 512, variant)
    assert set(kernels) == SPLIT_KV | ({"schedule_kernel"} if "ragged" in variant else set())
    assert all(kernel["shared"] <= shared_bytes(target) for kernel in kernels.values())
    assert dtype == "float32" or {"mma", "mfma"} & set(kernels["attend_kernel"]["uses"])
    assert "mixed swizzles" not in kernels["attend_kernel"]["uses"]


@pytest.mark.slow_except("16-bit")
@pytest.mark.parametrize("variant", MLA_VARIANTS, ids=lambda name: "16-bit" if name == "plain" else name)
def test_hopper_mla_kernels(compile_kernels, variant):
    kernels = compile_kernels(
        "sm_90", "mla hopper", "float16" if variant == "everything" else "bfloat16", 576, 512, variant
    )
    assert set(kernels) == SPLIT_KV | ({"schedule_kernel"} if "ragged" in variant else set())
    shared, uses = kernels["attend_kernel"]["shared"], set(kernels["attend_kernel"]["uses"])
    assert shared <= shared_bytes("sm_90")
    assert uses == {"mma", "wgmma", "setmaxnreg"} | (
        {"cp.async.bulk.tensor"} if variant in ("plain", "many heads", "ragged") else set()
    )
    assert_no_new_spills(kernels["attend_kernel"], variant)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["few", "many"])
@pytest.mark.parametrize(
    ("target", "dtype", "dim", "v_dim", "chosen"),
    [
        *((target, "bfloat16", 128, 128, "") for target in TARGETS),
        *((target, "float16", 256, 256, "+fp8+options+alibi") for target in ("sm_86", "sm_90", "gfx942")),
        *((target, "bfloat16", 512, 512, "") for target in ("sm_86", "sm_90", "gfx942")),
        ("sm_86", "bfloat16", 256, 256, ""),
        ("sm_86", "float32", 256, 256, ""),
        ("sm_90", "float16", 72, 24, ""),
    ],
)
def test_paged_kernels(compile_kernels, target, dtype, dim, v_dim, variant, chosen):
    kernels = compile_kernels(target, "paged triton", dtype, dim, v_dim, variant + chosen)
    assert set(kernels) == SPLIT_KV | {"schedule_kernel"}
    assert all(kernel["shared"] <= shared_bytes(target) for kernel in kernels.values())
    assert dtype == "float32" or {"mma", "mfma"} & set(kernels["attend_kernel"]["uses"])
    assert "mixed swizzles" not in kernels["attend_kernel"]["uses"]


@pytest.mark.slow_except("128-many-")
@pytest.mark.parametrize(
    ("dim", "variant", "dtype"),
    [
        *(
            (dim, f"{rows}{fp8}", "bfloat16")
            for dim in (64, 128, 256)
            for rows in ("few", "many")
            for fp8 in ("", "+fp8")
        ),
        *((dim, "many+gather", "bfloat16") for dim in (64, 128, 256)),
        (128, "many+options", "float16"),
        (128, "many+alibi", "bfloat16"),
    ],
)
def test_hopper_paged_kernels(compile_kernels, dim, variant, dtype):
    kernels = compile_kernels("sm_90", "paged hopper", dtype, dim, dim, variant)
    assert set(kernels) == SPLIT_KV | {"schedule_kernel"}
    kernel, is_many = kernels["attend_kernel"], variant.startswith("many")
    assert kernel["shared"] <= shared_bytes("sm_90")
    by_tma = variant in ("many", "many+options", "many+alibi")
    assert set(kernel["uses"]) == {"mma", "setmaxnreg", *["wgmma"] * is_many, *["cp.async.bulk.tensor"] * by_tma}
    assert_no_new_spills(kernel, "paged", dim, variant)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim", "variant", "backward"),
    [
        *(("bfloat16", dim, dim, "plain", EITHER) for dim in (64, 128)),
        *(("float16", dim, dim, "everything", ONE_PASS) for dim in (64, 128)),
        ("bfloat16", 96, 96, "plain+softcap", EITHER),
        ("float16", 128, 128, "plain+deterministic", TWO_PASSES),
        ("bfloat16", 128, 128, "plain+alibi", EITHER),
        ("bfloat16", 128, 128, "plain+dropout", EITHER),
        ("float16", 192, 128, "plain", TWO_PASSES),
        ("bfloat16", 256, 256, "plain+softcap", WIDE),
        ("bfloat16", 256, 256, "everything+softcap", WIDE),
        ("bfloat16", 512, 512, "plain", WIDE),
        ("float16", 512, 512, "everything", WIDE),
    ],
)
def test_hopper_kernels(compile_kernels, dtype, dim, v_dim, variant, backward):
    kernels = compile_kernels("sm_90", "hopper", dtype, dim, v_dim, variant)
    for_few = FEW_QUERIES if variant.startswith("plain") and "dropout" not in variant else set()
    helpers = HELPERS[variant.split("+")[0]] | (DROPOUT if "dropout" in variant else set())
    assert set(kernels) == helpers | {"forward_kernel", "combine_splits_kernel"} | backward | for_few
    assert all(kernels[name]["shared"] <= shared_bytes("sm_90") for name in for_few)
    for name in {"forward_kernel"} | backward - {"unpack_kernel"}:
        assert kernels[name]["shared"] <= shared_bytes("sm_90")
        assert {"wgmma", "cp.async.bulk.tensor", "setmaxnreg"} <= set(kernels[name]["uses"])
        assert not {"mixed swizzles", "serialised products"} & set(kernels[name]["uses"])
        # Workers with one job share one loop, in which they never meet. Those with two jobs hand data over at barriers.
        has_two_jobs = name == "wide_backward_kernel" or (name, dim) == ("dq_kernel", 512)
        assert [count > 0 for count in kernels[name]["barriers"]] == ([True, True] if has_two_jobs else [False])
        assert_no_new_spills(kernels[name], dim, *variant.split("+")[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "dim", "v_dim", "variant"),
    [
        *((target, "bfloat16", 576, 512, "latent") for target in TARGETS),
        *((target, "bfloat16", 128, 128, "128+16+options") for target in TARGETS),
        *((target, "float16", 256, 256, "1+deterministic") for target in TARGETS if target != "sm_80"),
        *((target, "float16", 256, 256, "64+deterministic") for target in TARGETS if target != "sm_80"),
        *((target, "float32", 576, 512, "latent") for target in ("sm_80", "gfx942")),
        *((target, "bfloat16", 256, 256, "4+8") for target in ("sm_86", "sm_90", "gfx942")),
        ("sm_86", "float32", 256, 256, "64"),
        ("sm_90", "float16", 72, 24, "1"),
        ("sm_90", "float16", 72, 24, "128"),
    ],
)
def test_sparse_kernels(compile_kernels, target, dtype, dim, v_dim, variant):
    kernels = compile_kernels(target, "sparse triton", dtype, dim, v_dim, variant)
    by_blocks = variant.startswith(("4", "64", "128"))
    by_rows = "deterministic" in variant or not variant.startswith(("64", "128"))
    products = {
        "forward_kernel",
        *["by_blocks_kernel"] * by_blocks,
        *["by_rows_kernel"] * by_rows,
    }
    assert {name for name in kernels if name.startswith(("forward", "by_"))} == products
    for name, kernel in kernels.items():
        assert kernel["shared"] <= shared_bytes(target) and "mixed swizzles" not in kernel["uses"], name
        assert name not in products or dtype == "float32" or {"mma", "mfma"} & set(kernel["uses"]), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "dim", "variant"),
    [
        ("bfloat16", 576, "latent"),
        ("float16", 576, "latent+deterministic+16"),
        ("bfloat16", 512, "latent+options"),
    ],
)
def test_hopper_sparse_kernels(compile_kernels, dtype, dim, variant):
    kernels = compile_kernels("sm_90", "sparse hopper", dtype, dim, 512, variant)
    for name in ("attend_kernel", "backward_kernel"):
        assert kernels[name]["shared"] <= shared_bytes("sm_90")
        assert set(kernels[name]["uses"]) == {"mma", "wgmma", "setmaxnreg"}
        assert_no_new_spills(kernels[name], dim, variant)


INDEXER_PRODUCTS = {
    "keys": {"scores_kernel"},
    "slots": {"scores_kernel"},
    "loss": {"reduce_kernel", "gradients_kernel"},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "dim", "attention_dim", "variant"),
    [
        *((target, "float8_e4m3fn", 128, 0, "keys") for target in TARGETS),
        *((target, "bfloat16", 128, 0, "slots+32") for target in TARGETS),
        *((target, "bfloat16", 128, 576, "loss") for target in TARGETS),
        *((target, "float32", 128, 0, "keys") for target in ("sm_86", "gfx942")),
        *((target, "float16", 256, 0, "keys") for target in ("sm_86", "gfx942")),
        *((target, "float16", 256, 256, "loss+deterministic") for target in ("sm_86", "gfx942")),
        *((target, "bfloat16", 128, 256, "loss+128") for target in ("sm_86", "sm_100")),
        ("sm_86", "float32", 128, 576, "loss"),
        ("sm_90", "float16", 40, 0, "keys+24"),
        ("sm_90", "float16", 40, 72, "loss+24"),
    ],
)
def test_indexer_kernels(compile_kernels, target, dtype, dim, attention_dim, variant):
    kernels = compile_kernels(target, "indexer triton", dtype, dim, attention_dim, variant)
    for name, kernel in kernels.items():
        assert kernel["shared"] <= shared_bytes(target) and "mixed swizzles" not in kernel["uses"], name
    for name in INDEXER_PRODUCTS[variant.split("+")[0]]:
        assert {"mma", "mfma"} & set(kernels[name]["uses"]) or dtype == "float32", name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "attention_dim", "variant"),
    [
        ("float8_e4m3fn", 0, "keys"),
        ("bfloat16", 0, "keys+32"),
        ("float16", 0, "keys+24"),
        ("float8_e4m3fn", 0, "slots"),
        ("bfloat16", 576, "loss"),
        ("float16", 512, "loss+32"),
    ],
)
def test_hopper_indexer_kernels(compile_kernels, dtype, attention_dim, variant):
    kernels = compile_kernels("sm_90", "indexer hopper", dtype, 128, attention_dim, variant)
    for name, kernel in kernels.items():
        assert kernel["shared"] <= shared_bytes("sm_90") and "mixed swizzles" not in kernel["uses"], name
    kernel = kernels["reduce_kernel" if attention_dim else "scores_kernel"]
    assert {"wgmma", "setmaxnreg"} <= set(kernel["uses"]) and "serialised products" not in kernel["uses"]
    assert_no_new_spills(kernel, dtype, variant)


@pytest.mark.slow_except("sm_90")
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_exchange_kernel(compile_kernels, target):
    uses = compile_kernels(target, "exchange", *"----")["exchange_kernel"]["uses"]
    assert uses == (["sys.release", "sys.acquire"] if target == "sm_90" else [])


@pytest.mark.slow_except("sm_90-bfloat16")
@pytest.mark.parametrize(
    ("target", "dtype", "rows", "variant"),
    [
        ("sm_80", "int8", 1024, "everything"),
        ("sm_86", "bfloat16", 1, "plain"),
        ("sm_90", "bfloat16", 1024, "plain"),
        ("sm_90", "float16", 1, "everything"),
        ("sm_90", "int8", 1024, "everything"),
        ("sm_90", "float8_e4m3fn", 1024, "plain"),
        ("sm_100", "bfloat16", 1024, "everything"),
        ("sm_100", "int8", 48, "plain"),
    ],
)
def test_collective_kernels(compile_kernels, target, dtype, rows, variant):
    kernels = compile_kernels(target, "collectives", dtype, rows, "-", variant)
    assert all(kernel["shared"] <= shared_bytes(target) for kernel in kernels.values())
    uses, has_tma = {name: set(kernel["uses"]) for name, kernel in kernels.items()}, TARGETS[target] >= 90
    for name in ("gather_matmul_kernel", "scatter_matmul_kernel"):
        assert "mma" in uses[name] and "mixed swizzles" not in uses[name]
        assert ("cp.async.bulk.tensor" in uses[name]) == has_tma
    assert ("fence.proxy" in uses["gather_matmul_kernel"]) == has_tma
    # On Hopper the tiles have no copiers among them, and so trade no flags with peers.
    copying = ["gather_kernel"] + ["gather_matmul_kernel"] * (target != "sm_90")
    for name in (*copying, "scatter_sum_kernel", "merge_across_kernel", "all_reduce_kernel"):
        assert {"sys.release", "sys.acquire"} <= uses[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "width"),
    [
        *((target, "bfloat16", 128) for target in TARGETS),
        *((target, "float32", 2880) for target in TARGETS),
        *((target, "float16", 28672) for target in ("sm_86", "sm_90")),
        *((target, "float32", 32768) for target in ("sm_86", "sm_90")),
        *((target, "float32", 14336) for target in ("sm_86", "sm_90", "gfx942")),
        ("gfx942", "float32", 16384),
        ("sm_90", "bfloat16", 8192),
    ],
)
def test_hadamard_kernel(compile_kernels, target, dtype, width):
    kernel = compile_kernels(target, "hadamard", dtype, width, *"--")["hadamard_kernel"]
    assert kernel["shared"] <= shared_bytes(target) and "mixed swizzles" not in kernel["uses"]
    needs_product = width in (2880, 28672) or (target, width) == ("sm_86", 32768)
    assert bool({"mma", "mfma"} & set(kernel["uses"])) == needs_product
