"""What an ablation shows: the lead of each replaced norm or stage, in words and as a figure."""

from collections.abc import Iterator

import pandas as pd

from normfed.report import commands, scores
from normfed.report.grouping import Fields, other_differences
from normfed.report.scores import Lead
from normfed.report.words import listed, printable
from normfed.workdir.comparison import ORIGINAL, Replaced
from normfed.workdir.runs import Workdirs, find_runs

COLUMNS = ["layers", "lead", "lead_low", "lead_high", "seeds", "overrides", "setting", "variant"]
_MOST = 0.75  # The share of a gain that counts as most of it.


def leads(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each ablated variant and setting, from the input to the output.

    Besides `COLUMNS` it has `replaced`, `gain` as a `Lead`, and the labels `label` and `original`.
    """
    firsts, rows = runs.drop_duplicates("label"), []
    firsts = firsts[[bool(run.chosen) for run in firsts.run]]
    originals = firsts[firsts.variant == ORIGINAL]
    for _, row in firsts.iterrows():
        if not (row.run.part and row.run.part.replaced):
            continue
        replaced = row.run.part.replaced
        beside = originals.run.map(lambda run: run.folder.parent) == row.run.folder.parent
        for _, original in (
            originals[beside & (originals.setting == row.setting)].head(1).iterrows()
        ):
            gain = _gain(runs, row, original)
            values = ",".join(replaced.layers), *gain, row.run.config["model.norm_overrides"]
            rows.append(
                (*values, row.setting, row.variant, replaced, gain, row.label, original.label)
            )
    # A stage comes before its own layers, if those were ablated one by one as well.
    rows.sort(key=lambda row: (row[8].depths[0], -len(row[8].depths)))
    return pd.DataFrame(rows, columns=[*COLUMNS, "replaced", "gain", "label", "original"])


def by_setting_and_norm(table: pd.DataFrame) -> list[tuple[str, str, pd.DataFrame]]:
    norms = table.replaced.map(lambda replaced: replaced.norm)
    return [(*key, own) for key, own in table.groupby([table.setting, norms], sort=False)]


def read(folders: Workdirs) -> list[dict[str, object]]:
    """The `COLUMNS` of the ablation in these runs, as plain values that can go to any process."""
    runs = scores.sections(scores.tidy(find_runs(folders)))
    return [row for own in runs for row in leads(own)[COLUMNS].to_dict("records")]


def explain(runs: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """For each setting and new norm, some sentences and the command to run next."""
    for setting, _, own in by_setting_and_norm(leads(runs)):
        text, command = _verdict(runs, own)
        yield f"With {setting}: " * bool(setting) + text, command


def _verdict(runs: pd.DataFrame, table: pd.DataFrame) -> tuple[str, str]:
    metric, original = scores.headline(runs), table.original.iloc[0]
    norm = printable(table.replaced.iloc[0].norm)
    missing = ""
    if len(unscored := table[table.seeds == 0]):
        missing = (
            f" Nothing is known of {_names(unscored)}: no seed has finished both there and in the "
            "original."
        )
    if (table := table[table.seeds > 0]).empty:
        return f"The ablation has no result.{missing}", ""

    least = scores.least_difference(metric, runs.score[runs.label == original].mean())

    def counts(gain: Lead) -> bool:
        return gain.mean > least if gain.seeds < 2 else gain.low > 0 and gain.mean > least / 2

    # Beside a layer that explains nearly everything, a small gain is most likely part of the same.
    matters = table.gain.map(counts)
    matters &= table.lead >= table.lead[matters].max() * (1 - _MOST)
    helps = _fewest(table[matters]).sort_values("lead", ascending=False)
    hurts = table[[counts(-gain) for gain in table.gain]].sort_values("lead")
    kept = "".join(
        f" Keep {printable(row.replaced.label)}: as {norm} it {row.gain.as_change(metric)}."
        for row in hurts.head(1).itertuples()
    )
    if helps.empty:
        best = table.loc[table.lead.idxmax()]
        text = (
            f"No layer stands out. The best is {printable(best.replaced.label)}, which as {norm} "
            f"{best.gain.as_change(metric)}.{kept}{missing}"
        )
        if best.lead > 2 * least:
            more = "--sweep=seed=" + ",".join(map(str, range(2 * best.seeds)))
            text += f" That may be chance: add {more} to the same command."
        if together := _all_replaced(runs, table):
            return f"{text} {together}", ""
        everywhere: Fields = {"model.norm_overrides": _overrides(runs, table)}
        text += (
            " Where each norm alone can do the whole damage, only replacing them all helps. Try "
            "that next:"
        )
        return text, commands.compare(runs, [original], {"all": everywhere})

    best, others = helps.iloc[0], table[~matters]
    gains = [
        f"{printable(row.replaced.label)} {row.gain.as_change(metric)}"
        for row in helps.itertuples()
    ]
    text = f"{_names(helps)} matter. As {norm}, {listed(gains)}."
    if len(helps) == 1:
        subject = "The norm {} is" if len(best.replaced.layers) == 1 else "The norms {} are"
        text = (
            f"{subject.format(printable(best.replaced.label))} at fault: the change to {norm} "
            f"{best.gain.as_change(metric)}."
        )
    if len(others):
        second = others.loc[others.lead.idxmax()]
        text += (
            f" Of the others the best is {printable(second.replaced.label)}, which "
            f"{second.gain.as_change(metric)}."
        )
    text += kept + missing
    if best.seeds < 2:
        text += " One seed cannot tell that from chance: add --sweep=seed=0,1,2."
    if len(best.replaced.layers) > 1 and not _is_part_of(table, best.replaced).any():
        text += f" To go deeper, add --ablate_layers={printable(best.layers)}."
    overrides = _overrides(runs, helps)
    together = ", which were not yet trained together" * (len(helps) > 1)
    text += f" Use model.norm_overrides={printable(overrides)}{together}:"
    run = runs.run[runs.label == best.label].iloc[0]
    return text, commands.single(run, {"model.norm_overrides": overrides}, "runs/mended")


def _gain(runs: pd.DataFrame, row: pd.Series, original: pd.Series) -> Lead:
    return scores.leads(runs, [(row.label, original.label)], scores.judged_column(original))[0]


def _all_replaced(runs: pd.DataFrame, table: pd.DataFrame) -> str:
    """A sentence on a further variant that has the new norm everywhere, if one has a score."""
    firsts = runs.drop_duplicates("label").set_index("label", drop=False)
    original, norm = firsts.loc[table.original.iloc[0]], printable(table.replaced.iloc[0].norm)
    everywhere = set(_overrides(runs, table).split(","))
    further = firsts[firsts.setting == original.setting].drop([original.label, *table.label])
    for _, row in further.iterrows():
        overrides = row.run.config.get("model.norm_overrides")
        has_all = set(overrides.split(",")) == everywhere if overrides else row.norm == norm
        is_alike = has_all and not other_differences(row.run, original.run)
        if is_alike and (gain := _gain(runs, row, original)).seeds:
            change = gain.as_change(scores.headline(runs))
            # `model.norm` also reaches the norms that `--ablate_layers` left out.
            which = "them all" if overrides else "every norm of the model"
            return f"Replacing {which}, as the variant {row.method} does, {change}."
    return ""


def _fewest(table: pd.DataFrame) -> pd.DataFrame:
    """A stage gives way to its own layers if they have most of its gain, and else they to it."""
    dropped = set()
    for stage in table.itertuples():
        parts = table[_is_part_of(table, stage.replaced)]
        dropped |= {stage.Index} if parts.lead.sum() >= _MOST * stage.lead else {*parts.index}
    return table.drop(list(dropped))


def _is_part_of(table: pd.DataFrame, stage: Replaced) -> pd.Series:
    return table.replaced.map(lambda each: set(each.layers) < set(stage.layers)).astype(bool)


def _overrides(runs: pd.DataFrame, table: pd.DataFrame) -> str:
    """The original's own overrides, and after them those of all these rows."""
    original = runs.run[runs.label == table.original.iloc[0]].iloc[0]
    entries = [entry for each in table.sort_index().replaced for entry in each.overrides.split(",")]
    own = original.config.get("model.norm_overrides", "")
    return ",".join(filter(None, [own, *dict.fromkeys(entries)]))


def _names(table: pd.DataFrame) -> str:
    return listed(printable(replaced.label) for replaced in table.replaced)
