"""Runs a script in bf16 on a CPU without bf16 instructions: `python -m benchmark.emulate_bf16 SCRIPT.py FLAGS`.

torch's own bf16 products are many times slower than fp32 on such a CPU. These round as the instructions do.
"""

import runpy
import sys

import torch
from torch import Tensor, nn


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """Under autocast: bf16 in, sums in fp32, and bf16 out. The casts round the gradients too."""
    if not torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, layer.weight, layer.bias)
    with torch.autocast("cpu", enabled=False):
        return nn.functional.linear(*(t.bfloat16().float() for t in (x, layer.weight, layer.bias))).bfloat16()


if __name__ == "__main__":
    nn.Linear.forward = linear  # type: ignore[method-assign, assignment]
    sys.argv = [*sys.argv[1:], "--precision", "bf16", "--no-cuda"]
    runpy.run_path(sys.argv[0], run_name="__main__")
