"""What a device supports."""

from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch


@cache
def _get_cpu_capabilities() -> Mapping[str, Any]:
    return torch.cpu.get_capabilities()


def has_fast_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `device` multiplies this half-precision dtype natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= ((8, 0) if dtype == torch.bfloat16 else (7, 0))
    if device.type == "cpu":
        capabilities = _get_cpu_capabilities()
        return dtype == torch.bfloat16 and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return device.type == "mps"


def has_float32_output_matmul(device: torch.device) -> bool:
    """Whether `torch.mm` on half-precision operands can return its float32 accumulator."""
    return device.type == "cuda"


def supports_triton(device: torch.device) -> bool:
    return device.type == "cuda" and has_fast_matmul(device, torch.bfloat16) and find_spec("triton") is not None


def prefers_onednn(device: torch.device) -> bool:
    """Whether oneDNN is faster than MKL, torch's default for float32, which does not use AVX-512 on AMD."""
    capabilities = _get_cpu_capabilities()
    is_amd_avx512 = "AMD" in capabilities.get("cpu_name", "") and bool(capabilities.get("avx512_f"))
    return device.type == "cpu" and is_amd_avx512 and torch.backends.mkldnn.is_available()
