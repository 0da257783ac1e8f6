"""pfl's FederatedAveraging on the PyTorch model. It does not average running statistics."""

import functools
import itertools
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from torch_models import Net, tensors


class Pfl:
    def __init__(self, work: SimpleNamespace) -> None:
        self.work, self.net = work, Net(work)
        self.net.metrics = lambda *batch: {}
        x, y, batches = tensors(work)

        class Scheduled(Dataset):
            """One pass yields all of a client's epochs, in the order that everyone uses."""

            def iter(self, batch_size: int | None) -> Iterator:
                return ([x[rows], y[rows]] for rows in batches[self.user_id])

        class Algorithm(FederatedAveraging):
            def get_next_central_contexts(self, *args, **kwargs):
                contexts, *rest = super().get_next_central_contexts(*args, **kwargs)
                for context in contexts or ():  # pfl evaluates in its first round
                    object.__setattr__(context, "do_evaluation", False)
                return contexts, *rest

        users = itertools.cycle(range(len(batches)))
        data = FederatedDataset(
            lambda user: Scheduled([y[work.clients[user]]], user_id=user), lambda: next(users)
        )
        self.backend, self.algorithm = SimulatedBackend(data, None), Algorithm
        self.model = PyTorchModel(
            self.net,
            functools.partial(torch.optim.SGD, momentum=work.momentum, fused=True),
            torch.optim.SGD(self.net.parameters(), 1.0),
        )

    def round(self) -> None:
        work = self.work
        self.algorithm().run(
            NNAlgorithmParams(1, 1, train_cohort_size=len(work.clients), val_cohort_size=0),
            self.backend,
            self.model,
            NNTrainHyperParams(work.batch_size, 1, work.learning_rate),
            NNEvalHyperParams(None),
            send_metrics_to_platform=False,
        )

    def params(self) -> dict[str, np.ndarray]:
        return self.net.flax_params()
