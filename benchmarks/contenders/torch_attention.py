"""normfed's ViT and causal transformer in PyTorch, with layer norm before each residual branch."""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

_HEADS, _PATCH = 4, 4


class AttentionNet(nn.Module):
    def __init__(self, work: SimpleNamespace) -> None:
        super().__init__()
        if work.norm != "layer":
            raise ValueError(f"PyTorch's {work.model} is written only for layer norm.")
        self.causal = work.model == "transformer"
        self.blocks = sum(key.startswith("qkv") for key in work.params) // 2
        self.values = nn.ParameterDict(
            {k: torch.tensor(_swap_layout(k, v)).contiguous() for k, v in work.params.items()}
        )
        if self.causal:
            half = self.values["embedding/embedding"].shape[1] // _HEADS // 2
            angles = np.outer(np.arange(work.x.shape[1]), 10_000.0 ** (-np.arange(half) / half))
            self.cos, self.sin = (
                torch.tensor(f(angles), dtype=torch.float32, device=work.device)
                for f in (np.cos, np.sin)
            )
        self.to(work.device)

    def flax_params(self) -> dict[str, np.ndarray]:
        return {k: _swap_layout(k, v.detach().cpu().numpy()) for k, v in self.values.items()}

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        x = F.embedding(x, self.values["embedding/embedding"]) if self.causal else self._tokens(x)
        activation = F.relu if self.causal else F.gelu
        for i in range(1, self.blocks + 1):
            x = x + self._attention(self._norm(x, f"norm{i}_1"), i)
            hidden = activation(self._dense(self._norm(x, f"norm{i}_2"), f"dense{i}_1"))
            x = x + self._dense(hidden, f"dense{i}_2")
        x = self._norm(x, "norm_last")
        logits = self._dense(x.flatten(0, 1) if self.causal else x[:, 0], "classifier")
        return F.cross_entropy(logits, y.flatten())

    def _tokens(self, images: torch.Tensor) -> torch.Tensor:
        squares = images.unfold(2, _PATCH, _PATCH).unfold(3, _PATCH, _PATCH)
        x = self._dense(squares.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2), "patches")
        token = self.values["tokens/class_token"].expand(len(x), 1, -1)
        return torch.cat([token, x], 1) + self.values["tokens/positions"]

    def _attention(self, x: torch.Tensor, block: int) -> torch.Tensor:
        qkv = self._dense(x, f"qkv{block}").unflatten(2, (3, _HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        if self.causal:
            query, key = self._rotate(query), self._rotate(key)
        y = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return self._dense(y.transpose(1, 2).flatten(2), f"projection{block}")

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], -1)

    def _dense(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return F.linear(x, self.values[f"{name}/kernel"], self.values[f"{name}/bias"])

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        scale, bias = self.values[f"{name}/scale"], self.values[f"{name}/bias"]
        return F.layer_norm(x, scale.shape, scale, bias)


def _swap_layout(key: str, value: np.ndarray) -> np.ndarray:
    """PyTorch keeps a dense layer's kernel as the transpose of Flax's."""
    return value.T if key.endswith("/kernel") else value
