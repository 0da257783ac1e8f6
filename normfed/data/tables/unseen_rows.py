"""Sets the unseen clients' rows apart before anything is decided about a table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from normfed.data import unseen
from normfed.data.dataset import Encoding, Unseen
from normfed.data.tables import ids, new_rows, splitting, target_columns
from normfed.data.tables.formats import Table
from normfed.errors import InputError


def divided(
    tables: Sequence[Table], owners: Sequence[str], target: str, value: str
) -> tuple[list[Table], list[Table]]:
    """Each table's rows of the clients that train, and of those that `partition.unseen` means."""
    rows = pd.concat([table.rows for table in tables])
    # A row without a client is a note below the table, or else it is refused later.
    is_owned = ~rows[list(owners)].isin(["", "?"]).any(axis=1).to_numpy(bool)
    if not owners or not is_owned.any():
        return list(tables), []
    codes = np.full(len(rows), -1)
    codes[is_owned], names = splitting.clients(rows[is_owned], owners, quietly=True)
    trains = is_owned & (np.arange(len(rows)) < len(tables[0].rows))
    training = np.unique(codes[trains & (rows[target] != "").to_numpy(bool)])
    chosen = set(unseen.choose(value, names, unseen.shuffled([names[i] for i in training])))
    if not chosen:
        return list(tables), []
    is_unseen = np.array([*(name in chosen for name in names), False])[codes]
    pairs = list(zip(tables, np.split(is_unseen, [len(tables[0].rows)]), strict=False))
    ours = [table._replace(rows=table.rows[~mask]) for table, mask in pairs if not mask.all()]
    return ours, [table._replace(rows=table.rows[mask]) for table, mask in pairs]


def read(
    tables: Sequence[Table],
    encoding: Encoding,
    targets: Sequence[str],
    owners: Sequence[str],
    group: Sequence[str],
) -> Unseen:
    """The unseen clients' training and test rows, by the encoding that the others gave."""
    reading = encoding["target"]
    rows = pd.concat([table.rows for table in tables], keys=["train", "test"][: len(tables)])
    try:
        rows = target_columns.present(rows, targets, reading["kind"], reading["listed"])
        is_known, unknown = target_columns.known_rows(rows, targets, reading)
        if unknown:
            unseen.warn_of_labels(int((~is_known).sum()), unknown)
        if (rows := rows[is_known]).empty:
            raise InputError("No row has a label that the other clients have.")
        is_test = rows.index.get_level_values(0) == "test"
        rows = rows.droplevel(0)
        table = tables[0]._replace(rows=rows)
        examples = new_rows.labelled(table, encoding, targets, adapt="public" in encoding)
    except InputError as error:
        raise InputError(f"Among the clients of {unseen.FIELD}: {error}") from error
    codes, names = splitting.clients(rows, owners, quietly=True)
    used = {*targets, *owners, *new_rows.feature_names(encoding)}
    found = ids.find(rows[[name for name in rows.columns if name not in used]])
    together = splitting.group_codes(rows[group[0]]) if group else None
    together = splitting.by_ids(rows[list(found)], together, codes)
    return unseen.gather(examples._replace(client=codes, group=together), is_test, names)
