"""normfed's models in PyTorch, channels last, built from parameters in Flax's layout."""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

_FLAX_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias"}


class Net(nn.Module):
    def __init__(self, work: SimpleNamespace) -> None:
        super().__init__()
        self.kind, self.names = work.model, list(work.params)
        self.layers = nn.ModuleDict()
        for key, value in work.params.items():
            name, leaf = key.split("/")
            if leaf == "scale":
                conv = f"conv{name.removeprefix('norm')}/kernel" in work.params
                batch_norm = nn.BatchNorm2d if conv else nn.BatchNorm1d
                is_batch = work.norm == "batch"
                self.layers[name] = (
                    batch_norm(len(value)) if is_batch else nn.GroupNorm(1, len(value))
                )
            elif value.ndim == 2:
                self.layers[name] = nn.Linear(*value.shape)
            elif value.ndim == 4:
                size, _, inputs, outputs = value.shape
                resnet = self.kind.startswith("resnet")
                stride = 2 if resnet and inputs != outputs else 1
                if self.kind == "resnet20" and name == "conv0":
                    stride = 1
                padding = 0 if self.kind == "cnn" else size // 2
                self.layers[name] = nn.Conv2d(
                    inputs, outputs, size, stride, padding, bias=not resnet
                )
        for key, value in work.params.items():
            axes = (3, 2, 0, 1) if value.ndim == 4 else None
            self._parameter(key).data = torch.tensor(value.transpose(axes)).contiguous()
        self.to(work.device, memory_format=torch.channels_last)

    def flax_params(self) -> dict[str, np.ndarray]:
        values = {key: self._parameter(key).detach().cpu().numpy() for key in self.names}
        return {k: v.transpose((2, 3, 1, 0) if v.ndim == 4 else None) for k, v in values.items()}

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        features = getattr(self, f"_{self.kind}")(x)
        return F.cross_entropy(self.layers["classifier"](features), y)

    def _parameter(self, key: str) -> nn.Parameter:
        name, leaf = key.split("/")
        return getattr(self.layers[name], _FLAX_NAMES[leaf])

    def _layer(self, x: torch.Tensor, name: str, norm: str) -> torch.Tensor:
        x = self.layers[name](x)
        return self.layers[norm](x) if norm in self.layers else x

    def _conv(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return self._layer(x, f"conv{name}", f"norm{name}")

    def _mlp(self, x: torch.Tensor) -> torch.Tensor:
        x = F.relu(self._layer(_flatten(x), "dense1", "norm1"), True)
        return F.relu(self._layer(x, "dense2", "norm2"), True)

    def _cnn(self, x: torch.Tensor) -> torch.Tensor:
        for name in "12":
            x = F.relu(F.max_pool2d(self._conv(x, name), 2), True)
        x = F.relu(self._layer(_flatten(x), "dense1", "norm3"), True)
        return F.relu(self.layers["dense2"](x), True)

    def _vgg11(self, x: torch.Tensor) -> torch.Tensor:
        for stage, depth in enumerate((1, 1, 2, 2, 2), 1):
            for i in range(1, depth + 1):
                x = self._conv(x, f"{stage}_{i}")
                x = F.relu(F.max_pool2d(x, 2) if i == depth else x, True)
        x = F.dropout(F.relu(self.layers["dense1"](_flatten(x)), True))
        return F.dropout(F.relu(self.layers["dense2"](x), True))

    def _resnet18(self, x: torch.Tensor) -> torch.Tensor:
        x = F.relu(F.max_pool2d(self._conv(x, "0"), 3, 2, 1), True)
        for block in range(1, 9):
            y = self._conv(F.relu(self._conv(x, f"{block}_1"), True), f"{block}_2")
            if f"conv{block}_skip" in self.layers:
                x = self._conv(x, f"{block}_skip")
            x = F.relu(x + y, True)
        return x.mean((2, 3))

    def _resnet20(self, x: torch.Tensor) -> torch.Tensor:
        x = F.relu(self._conv(x, "0"), True)
        for block in range(1, 10):
            y = self._conv(F.relu(self._conv(x, f"{block}_1"), True), f"{block}_2")
            if added := y.shape[1] - x.shape[1]:
                x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, added // 2, added // 2))
            x = F.relu(y + x, True)
        return x.mean((2, 3))


def tensors(work: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor, list[list[torch.Tensor]]]:
    """Tokens or scaled images, labels and batches, all made ready before the clock starts."""
    # Outside the comparison in full float32, cuDNN tunes itself and takes TF32, as XLA does.
    torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = work.precision == "default"
    if work.model == "transformer":
        x = torch.tensor(work.x, device=work.device).long()
    else:
        x = torch.tensor(work.x / np.float32(127.5) - 1, device=work.device).permute(0, 3, 1, 2)
    batches = [
        [torch.tensor(rows, device=work.device).long() for rows in own] for own in work.batches
    ]
    return x, torch.tensor(work.y, device=work.device).long(), batches


def _flatten(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1).flatten(1)
