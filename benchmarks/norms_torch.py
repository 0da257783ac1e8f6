"""Times PyTorch's norms for `norms.py`, which runs this file in another interpreter.

It takes the cases as JSON in its one argument, and prints their times as JSON.
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
from torch.nn import functional


def milliseconds(case: dict[str, Any], channels_last: bool) -> float:
    channels, is_sequence = case["shape"][-1], len(case["shape"]) == 3
    x, cotangent = torch.randn(2, *case["shape"])
    # PyTorch's RMS norm and layer norm reduce the last axes. Its other norms need the channels on
    # axis 1, and accept either memory format.
    if not (case["norm"] == "rms" or (case["norm"] == "layer" and is_sequence)):
        x, cotangent = x.movedim(-1, 1), cotangent.movedim(-1, 1)
        if not channels_last:
            x, cotangent = x.contiguous(), cotangent.contiguous()
    scale, bias, mean, var = (torch.ones(channels) for _ in range(4))
    leaves = [leaf.requires_grad_(case["backward"]) for leaf in (x, scale, bias)]

    def forward() -> torch.Tensor:
        match case["norm"]:
            case "batch":
                return functional.batch_norm(x, mean, var, scale, bias, training=True)
            case "layer" if is_sequence:
                return functional.layer_norm(x, (channels,), scale, bias)
            case "layer":
                return functional.group_norm(x, 1, scale, bias)
            case "instance":
                return functional.instance_norm(x, weight=scale, bias=bias)
            case "group":
                return functional.group_norm(x, case["num_groups"], scale, bias)
            case "rms" if is_sequence:
                return functional.rms_norm(x, (channels,), scale)
            case _:
                return functional.rms_norm(x, x.shape[1:]) * scale

    times: list[float] = []
    while sum(times[2:]) < case["seconds"] / 2 or len(times) < 7:  # the first two warm up
        start = time.perf_counter()
        y = forward()
        if case["backward"]:
            torch.autograd.grad(y, leaves, cotangent, allow_unused=True)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[2:])


if __name__ == "__main__":
    # PyTorch gets the faster of its two memory formats.
    best = [min(milliseconds(c, True), milliseconds(c, False)) for c in json.loads(sys.argv[1])]
    print(json.dumps({"version": torch.__version__, "milliseconds": best}))
