"""`partition.json`: how many examples of each class each client holds.

class_names     the name of each class, or of each group that the task has in place of classes
class_title     what those are; without it, classes
client_names    for natural clients, the user's own id of each
faulty          under an attack, the positions of the faulty clients
class_counts    for each client, its number of examples of every class
held_classes    in place of `class_counts`, where that would be large and mostly zeros: for each
                client, the classes that it holds and its number of examples of each

`split.json` beside it has the clients' examples, in the form that `partition.file` takes. Both are
the simulator's view: a private run's epsilon covers neither.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from normfed.workdir import files

FILE_NAME, SPLIT = "partition.json", "split.json"

_MOST_DENSE_COUNTS = 1_000_000


def write(
    folder: epath.Path,
    labels: Sequence[np.ndarray],
    class_names: Sequence[str],
    client_names: Sequence[str],
    class_title: str = "class",
    faulty: np.ndarray | None = None,
) -> None:
    """`labels` has the labels of each client's examples."""
    content: dict[str, object] = {"class_names": class_names}
    if class_title != "class":
        content["class_title"] = class_title
    if client_names:
        content["client_names"] = client_names
    if faulty is not None:
        content["faulty"] = faulty.tolist()
    classes = len(class_names)
    if len(labels) * classes <= _MOST_DENSE_COUNTS:
        content["class_counts"] = [np.bincount(own, minlength=classes).tolist() for own in labels]
    else:
        held = (np.unique(own, return_counts=True) for own in labels)
        content["held_classes"] = [[found.tolist(), counts.tolist()] for found, counts in held]
    files.write_json(folder / FILE_NAME, content, indent=None)


def write_split(folder: epath.Path, listing: Mapping[str, np.ndarray]) -> None:
    """Each client gets one line."""
    lines = (f"{json.dumps(name)}: {np.sort(own).tolist()}" for name, own in listing.items())
    files.write(folder / SPLIT, "{\n" + ",\n".join(lines) + "\n}\n")


def count_clients(content: Mapping[str, Any]) -> int:
    return len(content.get("class_counts") or content["held_classes"])


def faulty_clients(content: Mapping[str, Any] | None) -> list[str]:
    """The ids by which the user knows the faulty clients."""
    names = (content or {}).get("client_names")
    return [names[i] if names else str(i) for i in (content or {}).get("faulty", [])]


def class_counts(content: Mapping[str, Any], clients: Iterable[int]) -> np.ndarray:
    """The examples of these clients, as an array of shape (clients, classes)."""
    if "class_counts" in content:
        return np.array([content["class_counts"][client] for client in clients])
    held = (content["held_classes"][client] for client in clients)
    classes = len(content["class_names"])
    return np.array([np.bincount(np.array(found, int), counts, classes) for found, counts in held])
