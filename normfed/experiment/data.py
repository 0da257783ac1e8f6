"""From a config to the data of a run: its splits, its clients, and each client's test set."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from normfed import data, tasks
from normfed.config.settings import Settings
from normfed.data import remaking, split_files, unseen
from normfed.data.dataset import Encoding, Unseen, held_rows, select, with_rows
from normfed.data.labels import abridge
from normfed.errors import InputError
from normfed.experiment import listed_clients
from normfed.tasks.checks import as_scored, fit_task, make_task

_SOURCE = (
    *("name", "directory", "train_split", "test_split", "client_feature", "channel_axis"),
    *("target", "sequence_length", "drop", "keep", "group"),
)
SOURCE_FIELDS = tuple(f"data.{name}" for name in _SOURCE)
_SKEW_LABELS = "classes", "shards", "dirichlet"


class Roster(NamedTuple):
    """Every client, as it is before `partition.centralized` joins them.

    Attributes:
      ids: the ids that the user knows them by.
      sizes: their numbers of training examples.
      test_sets: the indices of their examples in the test split.
    """

    ids: list[int | str]
    sizes: list[int]
    test_sets: list[np.ndarray]


class RunData(NamedTuple):
    """What a run trains and tests on.

    Attributes:
      train: the split that `clients` index.
      held_out: the split `test`, and `validation` if there is one.
      clients: the indices of each client's training examples.
      test_sets: for the clients that are scored, the indices of their examples in the test split.
      validation_sets: likewise in any validation split, for those of them that have some.
      unseen: the clients that never train. No other attribute counts them among the clients.
      seen: the examples of `train` that anything may be fitted to.
      roster: all the clients, which are scored after the last round.
      listing: the content of a `partition.file` that gives these clients again.
      class_names: the name of each label.
      client_names: the user's own id of each client; empty unless the data or a file names them.
      task: what is predicted, fitted to the training split or the public examples.
      strata: the classes, or the groups that the task has in their place.
      inputs: what the examples are: `pixels`, `table` or `tokens`.
      encoding: how a table's rows or a text became the examples.
      public: the examples of `privacy.public_data`, which take the place of `train` in every fit.
      classes_listed: whether `class_names` stands apart from the clients' labels.
    """

    train: data.Split
    held_out: dict[str, data.Split]
    clients: list[np.ndarray]
    test_sets: dict[int, np.ndarray]
    validation_sets: dict[int, np.ndarray]
    unseen: Unseen | None
    seen: np.ndarray | slice
    roster: Roster
    listing: split_files.Listing
    class_names: tuple[str, ...]
    client_names: tuple[str, ...]
    task: tasks.Task
    strata: tasks.Strata
    inputs: str
    encoding: Encoding | None
    public: data.Split | None
    classes_listed: bool

    @property
    def fitted_to(self) -> data.Split:
        """The examples that decide the scaling."""
        return self.public or data.Split(self.train.x[self.seen], self.train.y[self.seen])

    def rosters(self) -> Iterator[tuple[Roster, data.Split]]:
        """The clients that train, then any that do not, each with the split to score them on."""
        yield self.roster, self.held_out["test"]
        if apart := self.unseen:
            ids = list(map(as_id, apart.names))
            yield Roster(ids, [0] * len(ids), list(apart.tested)), apart.examples

    def client_id(self, position: int) -> int | str:
        """The id that the user knows a client by."""
        return self.roster.ids[position] if self.client_names else position


def source(settings: Settings) -> dict[str, Any]:
    """The arguments of `data.load`. The task decides how the labels are read, not their values."""
    # A share of the clients that a partition makes can be taken only once it has made them.
    part = settings.partition
    by_reader = part.kind == "natural" or not unseen.share_of(part.unseen)
    if from_file := part.kind == "file" and bool(part.unseen):
        by_reader = not listed_clients.unseen_are_listed(part)
    # A stored encoding has been fitted to the clients, which public examples must undo.
    fits_anew = settings.privacy.public_data or (part.unseen and not by_reader) or from_file
    return {name: getattr(settings.data, name) for name in (*_SOURCE, "resize")} | {
        "labels": make_task(settings).labels,
        "public": settings.privacy.public_data,
        "rules": settings.rules,
        "encoding": None if fits_anew else settings.encoding,
        "unseen": part.unseen if by_reader else "",
    }


def given(settings: Settings, dataset: data.Dataset, judge_labels: bool = False) -> data.Dataset:
    """The user's own data set, with the run's rules and public examples, and its task's labels."""
    if dataset.unseen and not (settings.partition.unseen and dataset.remake):
        raise InputError(
            "The data set has set clients apart, but the config decides who trains. Pass it with "
            f"all its clients, and name these in partition.unseen: {abridge(dataset.unseen.names)}."
        )
    wanted = source(settings)
    labels = None if judge_labels else wanted["labels"]
    names = "rules", "encoding", "public", "unseen"
    return remaking.remade(dataset, labels, *(wanted[name] for name in names))


def divide(settings: Settings, dataset: data.Dataset) -> RunData:
    """Holds out the validation split, and divides the rest among the clients."""
    part, whole, held = settings.partition, with_rows(dataset), None
    listed = listed_clients.read(part, whole) if part.kind == "file" else None
    if listed and listed.are_natural:
        settings |= {"partition.kind": "natural"}
    if fraction := settings.data.validation_fraction:
        # Like the test split, it is the same for every seed.
        held = held_rows(_as_partitioned(settings, whole.train), fraction, 0, settings.rules)
    dataset, held_out = _without_validation(settings, whole, held)
    train, test = dataset.train, dataset.test

    task = fit_task(settings, train.y, dataset.public and dataset.public.y)
    strata = _strata(settings, task, train.y, dataset.class_names)
    grouped_train, grouped_test = (each._replace(y=strata.assign(each.y)) for each in (train, test))
    if listed:
        by_name = listed_clients.clients(listed, train, part.min_examples)
    else:
        by_name = _partitioned(settings, grouped_train, dataset.client_names)
    names, clients = list(by_name), list(by_name.values())
    listing = listed.listing if listed else {n: _rows(train)[own] for n, own in by_name.items()}
    size = settings.evaluation.examples_per_client
    as_listed = listed and (
        listed_clients.test_sets(listed, names, test)
        or listed_clients.namesakes_test_sets(listed, names, whole)
    )
    own = as_listed or data.client_test_sets(
        grouped_train, clients, grouped_test, size=size, seed=settings.seed
    )

    apart, seen, new = dataset.unseen, cast(np.ndarray | slice, slice(None)), {}
    if not apart and listed:
        new = listed_clients.choose_unseen(part.unseen, names)
    elif not apart and part.kind != "natural":
        new = _made_unseen(part.unseen, len(clients))
    if new:
        theirs = {name: (clients[i], own[i]) for i, name in new.items()}
        clients, own = ([x for i, x in enumerate(each) if i not in new] for each in (clients, own))
        names = [name for name in names if name not in theirs]
        seen = np.sort(np.concatenate(clients))
        rows = seen if held is None else np.flatnonzero(~held)[seen]
        dataset, held_out = _without_validation(
            settings, unseen.fitted_to(whole, rows), held, False
        )
        train, apart = dataset.train, unseen.of_partition(dataset, theirs)
        task = fit_task(settings, train.y[seen], dataset.public and dataset.public.y)
        if validation := held_out.get("validation"):  # A file may give them some of it.
            of_theirs = np.concatenate([listing[name] for name in theirs])
            held_out["validation"] = select(validation, ~np.isin(_rows(validation), of_theirs))
        if as_listed or test.client is not None:
            gone = np.concatenate([tested for _, tested in theirs.values()])
            stays = ~np.isin(np.arange(len(test.y)), gone)
            held_out["test"], places = select(dataset.test, stays), np.cumsum(stays) - 1
            own = [places[tested] for tested in own]
        for name in (name for name, split in held_out.items() if not len(split.y)):
            raise InputError(f"partition.unseen leaves no {name} example. Hold out other clients.")
    if settings.server.clients_per_round > len(clients):
        raise InputError(
            f"server.clients_per_round={settings.server.clients_per_round} is more than the "
            f"{len(clients)} clients{' that train' * bool(apart)}. Lower it, or set it to 0 for "
            "all of them."
        )

    candidates = [i for i, client in enumerate(clients) if len(client) and len(own[i])]
    scored = np.random.default_rng(settings.seed).permutation(candidates)[
        : settings.evaluation.clients
    ]
    test_sets, validation_sets = {int(i): own[i] for i in sorted(scored)}, {}
    if test_sets and (validation := held_out.get("validation")):
        grouped = validation._replace(y=strata.assign(validation.y))
        found = listed and listed_clients.test_sets(listed, [names[i] for i in test_sets], grouped)
        found = found or data.client_test_sets(
            grouped_train, [clients[i] for i in test_sets], grouped, size=size, seed=settings.seed
        )
        validation_sets = {i: each for i, each in zip(test_sets, found, strict=True) if len(each)}

    client_names = tuple(names) if listed or train.client is not None else ()
    roster = Roster(list(map(as_id, names)), list(map(len, clients)), own)
    if part.centralized:
        if part.local:
            raise InputError(
                "partition.centralized joins the clients, and partition.local keeps them apart. "
                "Set each in a variant of its own."
            )
        # The test sets stay those of the separate clients, so that the scores can be compared.
        clients, client_names = [np.concatenate(clients)], ()
    return RunData(
        train=train,
        held_out=held_out,
        clients=clients,
        test_sets=test_sets,
        validation_sets=validation_sets,
        unseen=apart,
        seen=seen,
        roster=roster,
        listing=listing,
        class_names=dataset.class_names,
        client_names=client_names,
        task=as_scored(settings, task, dataset.class_names),
        strata=strata,
        inputs=dataset.inputs,
        encoding=dataset.encoding,
        public=dataset.public,
        classes_listed=dataset.classes_listed,
    )


def _partitioned(
    settings: Settings, train: data.Split, known: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """The clients of `partition.kind`, by the ids of the data or else by their numbers."""
    names = "num_clients", "classes_per_client", "examples_per_class", "alpha", "min_examples"
    options = {name: getattr(settings.partition, name) for name in names}
    clients = data.partition(train, settings.partition.kind, seed=settings.seed, **options)
    if train.client is None:
        return {str(i): client for i, client in enumerate(clients)}
    codes = [train.client[client[0]] for client in clients]
    named = {known[c] if known else str(c): own for c, own in zip(codes, clients, strict=True)}
    if len(named) < len(clients):
        raise InputError("Two clients have the same id in client_names. Give each its own.")
    return named


def _rows(split: data.Split) -> np.ndarray:
    assert split.row is not None
    return split.row


def _as_partitioned(settings: Settings, split: data.Split) -> data.Split:
    return split if settings.partition.kind == "natural" else split._replace(client=None)


def _without_validation(
    settings: Settings, dataset: data.Dataset, held: np.ndarray | None, refill: bool = True
) -> tuple[data.Dataset, dict[str, data.Split]]:
    """The data set without the training examples that are `held`, and the splits to score on."""
    train, test = (_as_partitioned(settings, split) for split in (dataset.train, dataset.test))
    if held is None:
        return dataclasses.replace(dataset, train=train, test=test), {"test": test}
    validation = select(train, held)
    dataset = dataclasses.replace(dataset, train=select(train, ~held), test=test)
    if refill:
        dataset, validation = data.refill_gaps(dataset, validation)
    return dataset, {"test": dataset.test, "validation": validation}


def _made_unseen(value: str, count: int) -> dict[int, str]:
    """By position, the ids of the unseen ones among the clients that a partition made.

    Those are in a random order, so the last are taken, and the others keep their numbers.
    """
    last_first = [str(i) for i in reversed(range(count))]
    return {int(name): name for name in reversed(unseen.choose(value, (), last_first))}


def as_id(client: object) -> int | str:
    """The id 7 may come as 7, 7.0 or "7", but 007 is another."""
    is_whole = isinstance(client, float | np.floating) and client.is_integer()
    name = f"{client:.0f}" if is_whole else unicodedata.normalize("NFC", str(client).strip())
    return int(name) if re.fullmatch("0|-?[1-9][0-9]*", name) else name


def _strata(
    settings: Settings, task: tasks.Task, y: np.ndarray, class_names: tuple[str, ...]
) -> tasks.Strata:
    if task.strata:
        return task.strata(y, class_names)
    if settings.partition.kind in _SKEW_LABELS:
        raise InputError(
            f"partition.kind={settings.partition.kind} divides the examples by class, but those of "
            f"task.kind={settings.task.kind} have none. Set partition.kind to natural, iid or "
            "quantity."
        )
    return tasks.Strata(lambda labels: np.zeros(len(labels), np.int32), ("all",))
