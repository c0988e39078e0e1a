"""Arguments for FlashInfer's `allreduce_fusion`, and what it must make of them."""

import torch

from spanwise.compat.flashinfer import QuantizationSFLayout, allreduce_fusion
from tests.compat.paddle_problems import in_paddle, in_torch

E4M3 = torch.float8_e4m3fn
FIXED, PACKED, BY_TOKEN, MX = (2, 4), (8, 9), (10, 11), (13, 14)
PATTERNS, WITH_NORM_OUT = (0, 1, *FIXED, *PACKED, *BY_TOKEN, *MX), (1, 4, 9, 11, 14)
OUTPUTS = ("output", "residual_out", "norm_out", "quant_out", "scale_out")
UNWRITTEN = 0x55


def unwritten(shape, dtype, device):
    return torch.full((*shape, dtype.itemsize), UNWRITTEN, dtype=torch.uint8, device=device).view(dtype).squeeze(-1)


def bytes_of(x):
    """Of all the memory from its first element to its last."""
    length = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) + 1
    return x.as_strided([length if x.numel() else 0], [1]).view(torch.uint8).cpu()


class Fusion:
    """The same on every rank. Each pattern is given all five outputs, as in FlashInfer's own tests."""

    def __init__(self, pattern, size, tokens, hidden, dtype, device="cpu", **options):
        generator = torch.Generator().manual_seed(pattern + tokens)
        drawn = torch.randn((size + 1) * tokens + 1, hidden, generator=generator).to(device, dtype)
        self.pattern, self.gamma, self.residual = pattern, drawn[0], drawn[1 : tokens + 1]
        self.inputs = drawn[tokens + 1 :].view(size, tokens, hidden)
        self.options = {"rms_eps": 1e-3, "scale_factor": 0.02, "block_quant_group_size": 128} | options
        self.group_size = 32 if pattern in MX else self.options["block_quant_group_size"]

    def arguments(self, rank):
        x = self.inputs[rank]
        (tokens, hidden), device = x.shape, x.device
        words, column = -(-hidden // self.group_size // 4), -(-tokens // 4) * 4
        if self.pattern in PACKED:
            scales = unwritten((words, column), torch.int32, device).T[:tokens]
        elif self.pattern in MX:
            scales = unwritten((-(-tokens // 128) * words * 512,), torch.uint8, device)
        else:
            scales = unwritten((tokens, 1), torch.float32, device)
        outputs = [*(unwritten(x.shape, dtype, device) for dtype in (x.dtype, x.dtype, x.dtype, E4M3)), scales]
        inputs = {"input": x.clone(), "residual_in": self.residual.clone(), "rms_gamma": self.gamma.clone()}
        return inputs | dict(zip(OUTPUTS, outputs, strict=True)) | self.options | {"pattern": self.pattern}

    def run(self, rank, workspace):
        given = self.arguments(rank)
        return given, allreduce_fusion(workspace=workspace, **given)

    def check(self, given):
        """Sums are exact. The norm is within a rounding of float64's, and FP8 is exact given the norm."""
        got, dtype = {name: given[name].cpu() for name in OUTPUTS}, self.inputs.dtype
        total = sum(self.inputs.cpu().float()).to(dtype)
        if self.pattern == 0:
            assert torch.equal(got.pop("output"), total)
        else:
            hidden = (total.float() + self.residual.cpu()).to(dtype)
            assert torch.equal(got.pop("residual_out"), hidden)
            weight = self.gamma.cpu().double() + self.options.get("weight_bias", 0)
            norm = torch.nn.functional.rms_norm(hidden.double(), weight.shape, weight, self.options["rms_eps"])
            if self.pattern in WITH_NORM_OUT:
                rounding = torch.finfo(dtype).eps / 2 + 1e-6
                torch.testing.assert_close(got["norm_out"].double(), norm, rtol=rounding, atol=1e-7)
                norm = got.pop("norm_out")
            if self.pattern > 1:
                scale_out = None if self.pattern in FIXED else given["scale_out"]
                self._check_fp8(norm.float(), got.pop("quant_out"), scale_out)
                got = {name: x for name, x in got.items() if name != "scale_out" or scale_out is None}
        assert all((bytes_of(x) == UNWRITTEN).all() for x in got.values())

    def _check_fp8(self, norm, quant_out, scale_out):
        is_exact = self.pattern in WITH_NORM_OUT
        if self.pattern in FIXED:
            scales = torch.as_tensor(self.options["scale_factor"], dtype=torch.float32).cpu()
        elif self.pattern in BY_TOKEN:
            scales = scale_out.cpu()
            rtol = 0 if is_exact else torch.finfo(self.inputs.dtype).eps
            torch.testing.assert_close(scales, norm.abs().amax(1, keepdim=True) / 448, rtol=rtol, atol=0)
        else:
            exponents = self._read_exponents(scale_out, *norm.shape)
            largest = norm.double().unflatten(1, (-1, self.group_size)).abs().amax(-1)
            needed = (largest / 448).clamp(min=2**-127 if self.pattern in MX else 1e-10).log2()
            # Rounding the norm can take a group's largest value across a power of two.
            slack = 0 if is_exact else 0.01
            assert ((exponents >= needed - slack) & (exponents < needed + 1 + slack)).all()
            scales = (2.0 ** exponents.double()).float().repeat_interleave(self.group_size, 1)
        scaled = (norm / scales).clamp(-448, 448)
        values = quant_out.view(-1).view(E4M3)[: norm.numel()].view(norm.shape).float()
        if is_exact:
            assert torch.equal(values, scaled.to(E4M3).float())
        else:
            torch.testing.assert_close(values, scaled, rtol=2**-4 + 2**-7, atol=2**-10 + 2**-13)

    def _read_exponents(self, scale_out, tokens, hidden):
        """From each scale's address. Any other byte must be padding that is 0, or beyond the linear layout."""
        groups = hidden // self.group_size
        token, group, memory = torch.arange(tokens)[:, None], torch.arange(groups), bytes_of(scale_out).clone()
        if self.pattern in PACKED:
            at = (group // 4 * scale_out.stride(1) + token) * 4 + group % 4
        elif self.options.get("layout_code") == QuantizationSFLayout.LINEAR:
            at, memory = token * groups + group, memory[: tokens * groups]
        else:
            tile = token // 128 * -(-groups // 4) + group // 4
            at = tile * 512 + token % 32 * 16 + token % 128 // 32 * 4 + group % 4
        exponents, memory[at] = memory[at].int() - 127, 0
        assert not memory.any()
        return exponents

    def check_from_paddle(self, rank, workspace):
        given = self.arguments(rank)
        theirs = {name: in_paddle(x) if torch.is_tensor(x) else x for name, x in given.items()}
        if self.pattern in PACKED:
            tokens, column = len(given["input"]), given["scale_out"].stride(1)
            memory = in_paddle(unwritten((given["scale_out"].shape[1], column), torch.int32, "cpu"))
            theirs["scale_out"] = memory.T[:tokens]
        result = allreduce_fusion(workspace=workspace, **theirs)
        filled = {name: in_torch(theirs[name]) for name in OUTPUTS}
        if self.pattern in PACKED:
            filled["scale_out"] = in_torch(memory).T[:tokens]
        self.check(filled)
        last = ("output", "norm_out", "quant_out")[min(self.pattern, 2)]
        assert torch.equal(bytes_of(in_torch(result)), bytes_of(filled[last]))
