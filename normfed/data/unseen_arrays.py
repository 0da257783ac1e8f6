"""Sets the unseen clients' examples apart in the arrays that `from_arrays` is given."""

import numpy as np

from normfed.data import labels, storage, targets, tokens, unseen
from normfed.data.dataset import Dataset, Split, Unseen
from normfed.data.limits import check_size

_Arrays = dict[str, np.ndarray]


def divided(arrays: _Arrays, value: str) -> tuple[_Arrays, _Arrays, np.ndarray]:
    """The arrays of the clients that train, and of those that `partition.unseen` means.

    Third come the places of the training examples that stay. A test split that names no clients
    stays whole, and one that has only unseen clients goes with them.
    """
    codes, names = labels.encode({key: a for key, a in arrays.items() if key.startswith("client")})
    training = [names[code] for code in np.unique(codes["client_train"])]
    if not (chosen := set(unseen.choose(value, names, unseen.shuffled(training)))):
        return arrays, {}, np.arange(len(arrays["x_train"]))
    check_size(arrays["x_train"].nbytes, f"{unseen.FIELD} copies the data, which")
    is_unseen = np.array([name in chosen for name in names])
    ours: _Arrays = {}
    theirs: _Arrays = {}
    for key, array in arrays.items():
        if (owners := codes.get(f"client_{key.partition('_')[2]}")) is None:
            ours[key] = array
            continue
        for part, mask in (ours, ~is_unseen[owners]), (theirs, is_unseen[owners]):
            if mask.any():
                part[key] = array[mask]
    return ours, theirs, np.flatnonzero(~is_unseen[codes["client_train"]])


def read(arrays: _Arrays, dataset: Dataset, channel_axis: int | None) -> Unseen:
    """The unseen clients' arrays in the form of the data set that the others gave."""
    xs, ys, owners = (
        {f"{name}_train": np.concatenate(parts)} if parts else {}
        for name in ("x", "y", "client")
        for parts in [[array for key, array in arrays.items() if key.startswith(name)]]
    )
    is_test = np.arange(len(xs["x_train"])) >= len(arrays.get("x_train", ()))
    codes, names = labels.encode(owners)
    if dataset.labels == "tokens" and not ys:
        xs, ys = tokens.shift(xs)
    xs = storage.shaped(xs, dataset.inputs, channel_axis, dataset.train.x.ndim)
    if dataset.train.x.dtype == np.uint8:
        xs = storage.as_pixels(xs, None)
    elif dataset.inputs != "tokens":
        xs = storage.as_float32(xs, dataset.encoding)
    if dataset.labels == "tokens":
        xs, ys, class_names = tokens.with_targets(xs, ys)
    else:
        ys, class_names = targets.encode(ys, dataset.labels)
    x, y = xs["x_train"], ys["y_train"]
    found = unseen.gather(Split(x, y, codes["client_train"]), is_test, names)
    if dataset.labels == "classes":
        return unseen.of_classes(found, class_names, dataset.class_names)
    if dataset.labels == "flags" or y.dtype.kind == "f":
        return found
    # Tokens and masks are numbered by the user, and the model has outputs up to the largest.
    largest = (np.maximum(x, y) if dataset.labels == "tokens" else y).reshape(len(y), -1).max(1)
    is_known = largest < dataset.num_classes
    return unseen.only(found, is_known, np.unique(largest[~is_known]).tolist())
