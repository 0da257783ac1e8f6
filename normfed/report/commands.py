"""Says how to repeat runs, in words and as a command, and writes the commands that follow on."""

import itertools
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence

import pandas as pd

from normfed.config.fields import FIELDS, Value
from normfed.report import tables
from normfed.report.grouping import Fields, data_name, effective_fields
from normfed.report.words import describe, field_text, listed, printable, value_text
from normfed.workdir import partition
from normfed.workdir.runs import Run

_LEAST_SEEDS = 3
# A new variant that sets one of these fields inherits none with the prefixes beside it.
_REPLACED = {
    "statistics.policy": ("statistics.",),
    "model.norm": ("model.norm_overrides", "model.norm_momentum", "model.norm_epsilon"),
}
_OF_PARTITION = {
    "classes": "partition.classes_per_client",
    "shards": "partition.classes_per_client",
    "dirichlet": "partition.alpha",
    "quantity": "partition.alpha",
}


def methods_paragraph(runs: pd.DataFrame) -> str:
    """A section's resolved settings, its data and its software, in the words of a paper."""
    configs = {run: effective_fields(run) for run in runs.run}
    said = {"data.name", "partition.num_clients", "eval_every", "checkpoint_every"}

    def either(values: Iterable[object]) -> str:
        return listed(dict.fromkeys(values), "or")

    def say(field: str, zero: str = "0") -> str:
        said.add(field)
        values = {run: own[field] for run, own in configs.items() if field in own}
        texts = [
            (zero if value_text(value) == "0" else value_text(value))
            + " (derived)" * (field in run.record["origins"]["derived"])
            for run, value in values.items()
        ]
        return either(texts or ["the model's own"])

    def has(field: str, *values: Value) -> bool:
        return any(own.get(field) in values for own in configs.values())

    held = [each for run in runs.drop_duplicates("label").run if (each := run.partition())]
    clients = either(map(partition.count_clients, held)) if held else say("partition.num_clients")
    skews = dict.fromkeys(f for kind, f in _OF_PARTITION.items() if has("partition.kind", kind))
    epochs = say("client.epochs")
    sentences = [
        f"The data set is {either(printable(data_name(run)) for run in configs)} (fingerprint "
        f"{either(each[:16] for each in runs.fingerprint)}). The task is {say('task.kind')}, the "
        f"inputs' scaling is {say('data.scaling')}, and the share of the training split that is "
        f"held out for validation is {say('data.validation_fraction')}.",
        f"The training examples are divided among {clients} clients by the partition "
        f"{say('partition.kind')}{''.join(f' ({field_text(f)}: {say(f)})' for f in skews)}.",
        f"The model is {say('model.name')}, the norm {say('model.norm')}, and the policy for any "
        f"batch statistics {say('statistics.policy')}.",
        f"Training takes {say('rounds')} rounds. In each, {say('server.clients_per_round', 'all')} "
        f"clients train for {epochs} local epoch{'s' * (epochs != '1')} "
        f"in batches of {say('client.batch_size', 'all their')} examples, with "
        f"{say('client.optimizer')} at a learning rate of {say('client.learning_rate')}.",
        f"The server aggregates by {say('server.aggregator')}, and steps with "
        f"{say('server.optimizer')} at a rate of {say('server.learning_rate')}.",
    ]
    noises = [noise for run in configs for noise in run.metric("privacy/noise_multiplier").head(1)]
    if any(noises):
        sentences.append(
            f"Updates are clipped to {say('privacy.clip_norm')} and get noise of "
            f"{either(f'{noise:.3g}' for noise in noises)} times that, at a delta of "
            f"{say('privacy.delta')}."
        )
    changed = {name for run in configs for name in _changes(run, ())}
    changed |= {name for run in configs for name in run.record["origins"]["derived"]}
    if rest := sorted(name for name in changed - said if any(name in c for c in configs.values())):
        sentences.append(f"Other settings: {'; '.join(f'{field_text(n)} {say(n)}' for n in rest)}.")
    sentences.append("All other fields have their defaults.")

    variants = {}
    for method, own in runs[runs.variant != ""].groupby("method", sort=False):
        run = own.run.iloc[0]
        tuned = [n for n in run.tuned if len({each.config[n] for each in own.run}) == 1]
        variants[method] = describe({n: run.config.get(n) for n in [*run.part.fields, *tuned]})
    sentences += [f"The method {name} has {text}." for name, text in variants.items() if text]
    grids = dict.fromkeys(
        f"{field_text(name)} from {listed(map(value_text, values))}"
        for run in configs
        for name, values in _candidates(run).items()
    )
    if grids:
        sentences.append(f"Tuning on the first seed's validation score chose the {listed(grids)}.")
    seeds = sorted(set(runs.seed))
    sentences.append(f"The seed{'s are' if seeds[1:] else ' is'} {listed(seeds)}.")
    sentences.append(tables.definition(runs))
    versions = pd.DataFrame([run.record.get("versions", {}) for run in configs])
    used = [f"{n} {either(own.dropna())}" for n, own in versions.items() if own.notna().any()]
    sentences += [f"The software is {printable(listed(used))}."] if used else []
    if any(run.record["rules_off"] for run in configs):
        sentences.append("Some runs began under earlier rules, so a new launch may differ.")
    return " ".join(sentences)


def rerun(runs: pd.DataFrame) -> list[str]:
    """The commands that train a section's runs again. Other seeds or tuning need another."""
    seeds = runs.groupby("label").seed.agg(list)
    firsts = runs.drop_duplicates("label")
    launches = [
        repr((seeds[label], _candidates(run), run.record["launch"]["given"]))
        for label, run in zip(firsts.label, firsts.run, strict=True)
    ]
    commands = []
    for number, (_, rows) in enumerate(firsts.groupby(pd.Index(launches), sort=False), 1):
        part = rows.run.iloc[0].part
        # Values are tried on the seed that comes first.
        own = sorted(seeds[rows.label.iloc[0]], key=lambda s: not part or s != part.tuning_seed)
        variants, sweep = _as_grid(rows)
        workdir = "runs/again" + f"-{number}" * (number > 1)
        commands.append(_command(list(rows.run), variants, {**sweep, "seed": own}, workdir))
    return commands


def compare(
    runs: pd.DataFrame,
    labels: Sequence[str],
    new: Mapping[str, Fields] | None = None,
    more_seeds: bool = False,
) -> str:
    """Compares the methods with these labels, and `new` variants of the first by their fields."""
    rows, new = runs.drop_duplicates("label").set_index("label").loc[list(labels)], new or {}
    tune = _candidates(rows.run.iloc[0])
    variants = {row.method: _changes(row.run, tune) for _, row in rows.iterrows()}
    set_anew = [field for fields in new.values() for field in fields]
    replaced = tuple(start for field in set_anew for start in _REPLACED.get(field, ()))
    first = variants[rows.method.iloc[0]]
    kept = {field: value for field, value in first.items() if not field.startswith(replaced)}
    variants |= {f"new {n}" if n in variants else n: kept | fields for n, fields in new.items()}
    seeds = set(runs.seed[runs.label == labels[0]])
    count = max(len(seeds) * (2 if more_seeds else 1), _LEAST_SEEDS)
    all_seeds = sorted([*seeds, *(s for s in range(2 * count) if s not in seeds)][:count])
    workdir = f"runs/try-{'-'.join(new) or 'more-seeds'}"
    return _command(list(rows.run), variants, {"seed": all_seeds}, workdir)


def single(run: Run, changes: Fields, workdir: str) -> str:
    """Trains one run that is like this one, with its tuned values, but for the changes."""
    fields = _changes(run, ()) | changes
    if given := run.record["launch"]["given"]:
        passed = "".join(f", {argument}={argument}" for argument in given)
        assignments = "".join(f"config.{field} = {value!r}; " for field, value in fields.items())
        call = f"experiment.run(config, {workdir!r}{passed})"
        return printable(f"config = experiment.default_config(); {assignments}{call}")
    words = [f"--plugin={path}" for path in run.record["launch"]["plugins"]]
    words += ["--config=default", *(f"--config.{f}={v}" for f, v in sorted(fields.items()))]
    return printable(shlex.join(["python", "launch.py", *words, f"--workdir={workdir}"]))


def _as_grid(rows: pd.DataFrame) -> tuple[dict[str, Fields], dict[str, list[Value]]]:
    """Variants and swept values that give these experiments. Each is a variant if no grid does."""
    tune = _candidates(rows.run.iloc[0])
    swept = sorted(
        {name for own in rows.setting_fields for name in own if name in FIELDS} - {*tune}
    )
    sweep = {name: list(dict.fromkeys(run.config[name] for run in rows.run)) for name in swept}
    variants = {row.method: _changes(row.run, [*tune, *swept]) for _, row in rows.iterrows()}
    grid = [
        own | dict(zip(sweep, values, strict=True))
        for own in variants.values()
        for values in itertools.product(*sweep.values())
    ]
    wanted = [
        _changes(run, [*tune, *swept]) | {n: run.config[n] for n in swept} for run in rows.run
    ]
    if len(grid) == len(wanted) and all(grid.count(each) == 1 for each in wanted):
        return variants, sweep
    # A launch refuses two variants with one config, which repeats of a run have.
    distinct = {repr(own := _changes(r.run, tune)): (r.label, own) for _, r in rows.iterrows()}
    return dict(distinct.values()), {}


def _command(
    runs: Sequence[Run],
    variants: Mapping[str, Fields],
    sweep: Mapping[str, Sequence[Value]],
    workdir: str,
) -> str:
    """A run whose model or data was passed in Python gets a call, as no flags can repeat it."""
    given, tune = runs[0].record["launch"]["given"], _candidates(runs[0])
    if given:
        passed = "".join(f", {argument}={argument}" for argument in given)
        tuned = f", tune={tune!r}" if tune else ""
        return printable(
            f"experiment.compare(experiment.default_config(), {workdir!r}, {variants!r}{tuned}, "
            f"sweep={sweep!r}{passed})"
        )
    first, *others = variants.values()
    shared = {f: v for f, v in first.items() if all(f in o and o[f] == v for o in others)}
    plugins = {path for run in runs for path in run.record["launch"]["plugins"]}
    words = [f"--plugin={path}" for path in sorted(plugins)]
    words += [f"--config.{field}={value}" for field, value in sorted(shared.items())]
    for name, own in variants.items():
        assignments = ",".join(f"{f}={v}" for f, v in own.items() if f not in shared)
        words.append(f"--variant={name.replace(':', ' ')}:{assignments}".removesuffix(":"))
    words += [f"--tune={field}={_items(values)}" for field, values in tune.items()]
    words += [f"--sweep={field}={_items(values)}" for field, values in sweep.items()]
    return printable(shlex.join(["python", "launch.py", *words, f"--workdir={workdir}"]))


def _candidates(run: Run) -> dict[str, list[Value]]:
    """The values among which the run's were chosen. Those of a run that lost count as fixed."""
    return run.part.candidates if run.part and run.chosen else {}


def _changes(run: Run, varied: Collection[str]) -> Fields:
    """The fields that the run sets, but for the seed and those that are `varied` or unused."""
    config, origins, in_use = run.config, run.record["origins"], effective_fields(run)
    changed = {name for name, value in config.items() if value != run.defaults.get(name, value)}

    def could_move(name: str) -> bool:
        """Whether a launch that left the field unset might now derive or take another value."""
        if name in origins["chosen"]:
            return name in FIELDS and bool(FIELDS[name].follows)
        if name not in origins["kept"] or name not in in_use:
            return False
        if name not in FIELDS:  # A method's field starts with the method's name.
            return name.rpartition(".")[2].partition("_")[0] in config.values()
        is_idle = name.startswith("privacy.") and not config["privacy.clip_norm"]
        return not is_idle and not changed.isdisjoint(FIELDS[name].follows)

    left_out = "seed", *varied, *origins["derived"], *run.record["launch"]["unused"]
    return {
        name: value
        for name, value in config.items()
        if (name in changed or could_move(name)) and name not in left_out
    }


def _items(values: Iterable[Value]) -> str:
    return ",".join(f'"{value}"' if "," in str(value) else str(value) for value in values)
