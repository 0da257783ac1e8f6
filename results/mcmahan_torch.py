"""McMahan's non-IID MNIST run as a plain PyTorch loop that shares no code with normfed.

    python results/mcmahan_torch.py FOLDER_OF_GZIPPED_IDX_FILES LEARNING_RATE

Prints the first round that reaches 97%.
"""

import copy
import gzip
import itertools
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


def read(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    def values(name: str, header: int) -> torch.Tensor:
        content = bytearray(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, 784) / 255, values("labels-idx1", 8).long()


def train(server: nn.Module, x: torch.Tensor, y: torch.Tensor, rate: float) -> torch.Tensor:
    model = copy.deepcopy(server)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for batch in torch.randperm(len(y)).split(10):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


def rounds_to_97(folder: Path, rate: float) -> int:
    torch.manual_seed(0)
    (x, y), (test_x, test_y) = read(folder, "train"), read(folder, "t10k")
    clients = y.argsort(stable=True).reshape(200, 300)[torch.randperm(200)].reshape(100, 600)
    server = nn.Sequential(
        nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    )
    for round in itertools.count(1):
        cohort = clients[torch.randperm(100)[:10]]
        trained = torch.stack([train(server, x[own], y[own], rate) for own in cohort])
        vector_to_parameters(trained.mean(0), server.parameters())
        if (server(test_x).argmax(1) == test_y).double().mean() >= 0.97:
            return round


if __name__ == "__main__":
    print(rounds_to_97(Path(sys.argv[1]), float(sys.argv[2])))
