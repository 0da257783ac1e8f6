"""FedAvg as a PyTorch loop: on all threads, or as processes that share the cohort."""

import multiprocessing
import os
from types import SimpleNamespace

import numpy as np
import torch
from torch_attention import AttentionNet
from torch_models import Net, tensors

State = dict[str, torch.Tensor]


class Threads:
    def __init__(self, work: SimpleNamespace) -> None:
        self.work = work
        self.net = AttentionNet(work) if work.model in ("vit", "transformer") else Net(work)
        self.x, self.y, self.batches = tensors(work)
        # Views of the model's parameters and running statistics.
        self.own = {k: v for k, v in self.net.state_dict().items() if v.is_floating_point()}

    def round(self) -> None:
        self.load(self.train({k: v.clone() for k, v in self.own.items()}, range(len(self.batches))))
        if self.work.device == "cuda":
            torch.cuda.synchronize()

    def train(self, received: State, clients: range) -> State:
        """These clients' part of the average. All clients are of one size."""
        total = {name: torch.zeros_like(value) for name, value in received.items()}
        for client in clients:
            self.load(received)
            optimizer = torch.optim.SGD(
                self.net.parameters(), self.work.learning_rate, self.work.momentum, fused=True
            )
            for rows in self.batches[client]:
                optimizer.zero_grad()
                with torch.autocast(
                    self.work.device, torch.bfloat16, self.work.dtype == "bfloat16"
                ):
                    loss = self.net.loss(self.x[rows], self.y[rows])
                loss.backward()
                optimizer.step()
            for name, value in self.own.items():
                total[name].add_(value, alpha=1 / len(self.batches))
        return total

    def load(self, state: State) -> None:
        for name, value in self.own.items():
            value.copy_(state[name])

    def params(self) -> dict[str, np.ndarray]:
        return self.net.flax_params()


class Processes(Threads):
    def __init__(self, work: SimpleNamespace) -> None:
        global _forked
        torch.set_num_threads(1)
        super().__init__(work)
        _forked, self.count = self, len(os.sched_getaffinity(0))
        self.pool = multiprocessing.get_context("fork").Pool(self.count)

    def round(self) -> None:
        received = {name: value.numpy() for name, value in self.own.items()}
        shares = [(received, range(i, len(self.batches), self.count)) for i in range(self.count)]
        parts = self.pool.starmap(_train, shares, chunksize=1)
        self.load({name: torch.from_numpy(sum(part[name] for part in parts)) for name in received})


_forked: Threads


def _train(received: dict[str, np.ndarray], clients: range) -> dict[str, np.ndarray]:
    total = _forked.train({k: torch.from_numpy(v) for k, v in received.items()}, clients)
    return {name: value.numpy() for name, value in total.items()}
