"""`run`, `sweep`, `compare` and `ablate`, which each make one plan and then carry it out."""

import collections
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import flax.linen as nn
from absl import logging
from etils import epath
from flax import nnx
from ml_collections import ConfigDict

from normfed import data
from normfed.adapters.variables import Nested
from normfed.config.choices import choices_of
from normfed.errors import DivergedError, InputError
from normfed.experiment import ablation, plan, results, resume, runner
from normfed.experiment.ahead import CompilingAhead
from normfed.experiment.build import Materials, program_key, set_up
from normfed.experiment.plan import Changes, Design, Grid, Run
from normfed.experiment.results import Result
from normfed.experiment.runner import Callback
from normfed.federated.parallel import processes
from normfed.workdir import comparison, files, record

if TYPE_CHECKING:
    import pandas as pd


def run(
    config: ConfigDict,
    workdir: str | os.PathLike,
    *,
    model: nn.Module | nnx.Module | None = None,
    dataset: data.Dataset | None = None,
    variables: Nested | None = None,
    report: bool = True,
    callback: Callback | None = None,
) -> Result:
    """Trains as `config` says, on all of JAX's devices. The same call again continues the run.

    Args:
      config: from `default_config`.
      workdir: the folder for the run's files; may be a `gs://` path.
      model: in place of `config.model.name`, a module that returns logits. A Linen module is
        called as `model(x, train=...)`. An NNX module is called as `model(x)` after `train()` or
        `eval()`; training starts from its own weights, and leaves the module as it is.
      dataset: in place of `config.data.name`; see `normfed.data.from_arrays`.
      variables: pretrained variables to start from. They may leave out the head.
      report: whether to write `report.html`.
      callback: gets the row of `metrics.jsonl` of each round that this call trains, in the first
        process only. If it raises an error, the run is saved and stops.

    Raises:
      InputError: before any training, for a config, data set, model or workdir that does not fit.
      DivergedError: if the loss explodes, or it or the model stops being finite.
    """
    folder = files.as_path(workdir)
    _Launch(folder, Materials(model, dataset, variables), callback).carry_out(
        config, Design(), None, report
    )
    content = processes.from_leader(lambda: results.read_finished(folder))
    return results.as_result(folder, content, model, dataset)


def sweep(
    config: ConfigDict,
    workdir: str | os.PathLike,
    values: Grid,
    *,
    model: nn.Module | nnx.Module | None = None,
    dataset: data.Dataset | None = None,
    index: int | None = None,
    report: bool = True,
    variables: Nested | None = None,
    callback: Callback | None = None,
) -> list[epath.Path]:
    """Runs the grid, and returns the runs' folders.

    Every run is checked before the first trains. Finished runs are skipped, and a run that
    diverges is recorded as such while the rest go on.

    Args:
      config: the fields that are not swept.
      workdir: gets one folder a run, named after its values, and one report over all.
      values: for each dotted field name, its values.
      model: as in `run`.
      dataset: as in `run`.
      index: runs only this one of the grid, from 0, and writes no report: for job arrays.
      report: whether to write `report.html`.
      variables: as in `run`.
      callback: as in `run`. Each row also has `run`, the name of the run's folder.
    """
    if not values:
        raise InputError("A sweep needs at least one field, each with at least one value.")
    launch = _Launch(files.as_path(workdir), Materials(model, dataset, variables), callback)
    return launch.carry_out(config, Design(sweep=values), index, report)


def compare(
    config: ConfigDict,
    workdir: str | os.PathLike,
    variants: Mapping[str, Changes] | None = None,
    *,
    tune: Grid | None = None,
    sweep: Grid | None = None,
    baseline: str | None = None,
    model: nn.Module | nnx.Module | None = None,
    dataset: data.Dataset | None = None,
    variables: Nested | None = None,
    index: int | None = None,
    report: bool = True,
    callback: Callback | None = None,
) -> list[epath.Path]:
    """Runs each variant, and returns the folders of the runs that the table is made from.

        compare(
            config,
            "runs/fair",
            {"group": {"model.norm": "group"}, "frozen": {"statistics.policy": "freeze"}},
            tune={"client.learning_rate": [0.01, 0.03, 0.1]},
            sweep={"seed": [0, 1, 2]},
        )

    Args:
      config: the fields that all variants share.
      workdir: gets one folder a run, and one report over all.
      variants: by each one's name, the fields that it sets, by their dotted names.
      tune: for each field, values to try on the first seed. For each variant and swept setting,
        only the combination that is best on the validation split goes on to the other seeds. A
        variant that sets a field itself, or does not use it, is not tuned over it.
      sweep: for each field, such as `seed`, values that every variant is run with.
      baseline: the variant that the report gives the others' leads over; by default the first.
      model: as in `run`.
      dataset: as in `run`.
      variables: as in `run`.
      index: does only this task, from 0, and writes no report: for job arrays. A task is one run,
        or with `tune` all the runs of one variant in one setting.
      report: whether to write `report.html`.
      callback: as in `sweep`.
    """
    if not variants and not tune:
        raise InputError("A comparison needs variants, or fields to tune.")
    design = Design(variants or {}, tune or {}, sweep or {}, baseline)
    launch = _Launch(files.as_path(workdir), Materials(model, dataset, variables), callback)
    return launch.carry_out(config, design, index, report)


def ablate(
    config: ConfigDict,
    workdir: str | os.PathLike,
    norm: str,
    variants: Mapping[str, Changes] | None = None,
    *,
    layers: str = "",
    tune: Grid | None = None,
    sweep: Grid | None = None,
    baseline: str | None = None,
    model: nn.Module | nnx.Module | None = None,
    dataset: data.Dataset | None = None,
    variables: Nested | None = None,
    index: int | None = None,
    report: bool = True,
    callback: Callback | None = None,
) -> "pd.DataFrame":
    """Trains the model as it is, and then with each of its norm layers in turn made `norm`.

    A model with more than six norms goes by stage. The seeds are 0, 1 and 2, unless `config` or
    `sweep` names others.

    Args:
      config: the model, and how it trains.
      workdir: gets one folder a run, and a report that says which layers matter.
      norm: the value of `model.norm` that is put in.
      variants: further methods for the same report, as in `compare`.
      layers: to go deeper, comma-separated places as in `model.norm_overrides`. Each norm that they
        name is then replaced alone, and `*` names all.
      tune: as in `compare`.
      sweep: as in `compare`.
      baseline: as in `compare`. The ablation's own leads are always over the model as it is.
      model: as in `run`.
      dataset: as in `run`.
      variables: as in `run`.
      index: as in `compare`.
      report: whether to write `report.html`.
      callback: as in `sweep`.

    Returns:
      A row for each layer or stage in each `setting`, from the input to the output. `layers` has
      their names, with commas between them. `lead` is the mean gain over the model as it is in the
      paired `seeds`, with its 95% interval from `lead_low` to `lead_high`. It is signed so that
      more is better, and is a fraction for an accuracy. `overrides` is the value of
      `model.norm_overrides` that the row's `variant` has.
    """
    import pandas as pd  # It is slow to import.

    from normfed.report.ablation import COLUMNS, read

    root, materials = files.as_path(workdir), Materials(model, dataset, variables)
    design = Design(variants or {}, tune or {}, sweep or {}, baseline)
    design, replaced = ablation.add_variants(
        choices_of(config), design, norm, layers, materials, root
    )
    folders = _Launch(root, materials, callback, replaced).carry_out(config, design, index, report)
    return pd.DataFrame(processes.from_leader(lambda: read(folders)), columns=COLUMNS)


@dataclasses.dataclass
class _Launch:
    """One start of the program. It adds to what `root` holds, and skips the finished runs."""

    root: epath.Path
    materials: Materials
    callback: Callback | None
    replaced: Mapping[str, comparison.Replaced] = dataclasses.field(default_factory=dict)
    ahead: CompilingAhead = dataclasses.field(init=False)
    started: int = 0
    total: int = 0

    def carry_out(
        self, config: ConfigDict, design: Design, index: int | None, report: bool
    ) -> list[epath.Path]:
        """Returns the folders of the runs that the table is made from."""
        runs = plan.plan(choices_of(config), design, self.materials, self.root)
        if index is not None:
            tasks, what = plan.tasks(runs, bool(design.tune)), "task" if design.tune else "run"
            if not 0 <= index < len(tasks):
                raise InputError(
                    f"The sweep has {what}s 0 to {len(tasks) - 1}, and no {what} {index}."
                )
            runs = tasks[index]
        groups = plan.tasks(runs, is_tuned=True)
        # A single run is checked as it starts.
        unfinished = {r.name for r in _grouped_by_program(runs) if r.name and self._check(r)}
        ordered = [
            each for group in groups for each in _grouped_by_program(_trials(group) or group)
        ]
        self.ahead = CompilingAhead(
            [each.settings for each in ordered if each.name in unfinished], self.materials
        )
        self.total = sum(len(_trials(group)) + len(_of_values(group, group[0])) for group in groups)
        self.total -= sum(bool(_trials(group)) for group in groups)
        try:
            chosen = [each for group in groups for each in self._train_best(group)]
        except DivergedError:
            self._update_report(report)
            raise
        self._update_report(report and index is None)
        return [self.root / each.name for each in chosen]

    def _check(self, run: Run) -> bool:
        """Whether a run has any round left. Raises if it may not continue what is in its folder."""
        folder = self.root / run.name
        try:
            setup = set_up(run.settings, self.materials)
            if processes.from_leader(lambda: (folder / "config.json").exists()):
                processes.from_leader(lambda: resume.next_record(folder, setup))
        except InputError as error:
            raise InputError(f"In the run {run.name}: {error}") from error
        status = processes.from_leader(lambda: record.read_status(folder))
        is_short = status.get("round", 0) < run.settings.rounds
        return is_short and status["state"] != "diverged"

    def _train_best(self, group: list[Run]) -> list[Run]:
        """Tries any tuned values on one seed, and trains the best of them on the others."""
        part, trials = group[0].part, _trials(group)
        if part and trials:
            processes.from_leader(lambda: comparison.mark_winner(self.root, part, None))
            self._train(trials)
            names = [trial.name for trial in trials]
            best = processes.from_leader(lambda: _choose(self.root, names, part))
            # If every value has diverged, the first stands for them in the table.
            group = trials[:1] if best is None else _of_values(group, trials[best])
            winner = group[0].part and group[0].part.values
            processes.from_leader(lambda: comparison.mark_winner(self.root, part, winner))
        group = [run._replace(part=run.part and run.part._replace(chosen=True)) for run in group]
        self._train(group[1:] if trials else group)
        return group

    def _train(self, runs: Sequence[Run]) -> None:
        """A run of several that diverges is recorded as such, and the rest go on."""
        for name, settings, part in _grouped_by_program(runs):
            setup, folder = set_up(settings, self.materials), self.root / name
            if not name:
                runner.execute(setup, folder, self.callback)
                continue
            self.started += 1
            logging.info("Run %d of %d: %s", self.started, self.total, name)
            if processes.is_leader():
                replaced = part and self.replaced.get(part.variant)
                comparison.write(folder, part and part._replace(replaced=replaced))
            self.ahead.before(setup)
            try:
                runner.execute(setup, folder, self._callback_of(name))
            except DivergedError as error:
                logging.warning("%s: %s", name, error)

    def _callback_of(self, name: str) -> Callback | None:
        callback = self.callback
        return None if callback is None else lambda row: callback(row | {"run": name})

    def _update_report(self, is_wanted: bool) -> None:
        if is_wanted and processes.is_leader():
            from normfed.report import writer  # pandas and matplotlib are slow to import.

            writer.update(self.root)


def _trials(group: Sequence[Run]) -> list[Run]:
    """The runs among which tuning chooses."""
    return [r for r in group if r.part and r.part.values and r.settings.seed == r.part.tuning_seed]


def _of_values(group: Sequence[Run], like: Run) -> list[Run]:
    return [
        run for run in group if not like.part or (run.part and run.part.values == like.part.values)
    ]


def _grouped_by_program(runs: Sequence[Run]) -> list[Run]:
    """Only the latest programs are kept, so the runs that share them must follow each other."""
    groups = collections.defaultdict(list)
    for each in runs:
        groups[program_key(each.settings)].append(each)
    return [each for group in groups.values() for each in group]


def _choose(root: epath.Path, names: Sequence[str], part: comparison.Part) -> int | None:
    """The position of the values that are best on validation. Of equal ones, the first wins."""
    from normfed.report import tuning  # pandas is slow to import.
    from normfed.workdir.runs import find_runs

    trials = [find_runs(root / name)[0] for name in names]
    merits = [trials[0].headline.sign * score for score in tuning.validation_scores(trials)]
    finite = {i: merit for i, merit in enumerate(merits) if not math.isnan(merit)}
    prefix = f"{part.contest}: " if part.contest else ""
    if not finite:
        logging.warning("%sEvery value has diverged. Try others, such as lower rates.", prefix)
        return None
    best = max(finite, key=finite.__getitem__)
    values = ", ".join(f"{name}={trials[best].config[name]}" for name in part.candidates)
    logging.info("%s%s is best on validation.", prefix, values)
    for warning in tuning.edge_warnings(trials[best]):
        logging.warning("%s%s", prefix, warning)
    return best
