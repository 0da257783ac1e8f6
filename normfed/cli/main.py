"""The flags, and what each use of them does."""

import functools
import logging
import sys
from pathlib import Path

import absl.logging
from absl import app, flags
from ml_collections import ConfigDict

from normfed import experiment
from normfed.cli import arguments, backend
from normfed.config import choices
from normfed.config.fields import Value
from normfed.errors import InputError
from normfed.experiment import resolution
from normfed.experiment.model import chosen_methods
from normfed.experiment.plan import Design
from normfed.federated.parallel import processes
from normfed.workdir import files, record

_CONFIG = flags.DEFINE_string(
    "config",
    None,
    "An ml_collections config file, or a preset's name. --config.FIELD=VALUE overrides a field. "
    "Without --config, --sweep and --variant, five norms are compared on the embedded digits.",
)
_PLUGIN = flags.DEFINE_multi_string(
    "plugin", [], "A .py file or a module that registers methods of your own. May be repeated."
)
_WORKDIR = flags.DEFINE_string("workdir", None, "Where results go. Default: a folder in runs/.")
_SWEEP = flags.DEFINE_multi_string("sweep", [], "FIELD=A,B,C. Repeat it for a grid.")
_VARIANT = flags.DEFINE_multi_string(
    "variant", [], "NAME:FIELD=VALUE,FIELD=VALUE. Repeat it for each method to compare."
)
_TUNE = flags.DEFINE_multi_string(
    "tune", [], "FIELD=A,B,C. Each variant takes the value that is best on the validation split."
)
_ABLATE = flags.DEFINE_string(
    "ablate", None, "NORM. Finds the layer at fault, by putting this norm in each one's place."
)
_ABLATE_LAYERS = flags.DEFINE_string(
    "ablate_layers", "", "With --ablate: the norms to replace one by one, and not by stage."
)
_BASELINE = flags.DEFINE_string(
    "baseline", None, "The method that leads are measured from. Default: the table's first."
)
_SWEEP_INDEX = flags.DEFINE_integer("sweep_index", None, "Run only this run of the sweep, from 0.")
_LIST_FIELDS = flags.DEFINE_bool("list_fields", False, "List every config field with its meaning.")
_REPORT = flags.DEFINE_multi_string(
    "report", [], "Write a report over the runs in this folder, without training. May be repeated."
)
_TARGET = flags.DEFINE_float(
    "target", None, "With --report: the score that rounds are counted to; 0.9 for 90%."
)
_EVALUATE = flags.DEFINE_multi_string(
    "evaluate", [], "Score the finished runs in this folder on the data in --config.data.name."
)
_STUDY = flags.DEFINE_string("study", None, "Run the study of this name.")
_MNIST = flags.DEFINE_string("mnist", None, "MNIST's path or TFDS name, for the two_clients study.")
flags.adopt_module_key_flags(backend)

_DEFAULT_NORMS = ["none", "batch", "layer", "instance", "group"]


def run() -> None:
    """Runs the command in `sys.argv`. A user's mistake ends it with one line."""
    try:
        argv = [sys.argv[0], *flags.FLAGS.read_flags_from_files(sys.argv[1:])]
        argv, overrides = arguments.split_overrides(argv)
        if {"--help", "-h", "--helpshort"} & set(argv):
            print(flags.FLAGS.module_help(__name__).partition(":\n")[2])
            return
        app.run(functools.partial(_main, overrides=overrides), argv)
    except (InputError, experiment.DivergedError, flags.Error) as error:
        sys.exit(f"normfed: {error}")
    except OSError as error:
        sys.exit(f"normfed: {error}. Nothing saved is lost: mend that, and launch again.")
    except KeyboardInterrupt:
        sys.exit("normfed: interrupted. The same command goes on from the last checkpoint.")


def _main(argv: list[str], overrides: dict[str, str]) -> None:
    if argv[1:]:
        raise InputError(f"{argv[1]!r} is not a flag. --help lists them.")
    _log_briefly()
    sys.path.append(str(Path.cwd()))  # A plug-in, config or model may import the user's modules.
    if not (_LIST_FIELDS.value or _REPORT.value):
        backend.start()  # The devices are fixed once the user's code has made an array.
    for plugin in _PLUGIN.value:
        arguments.import_plugin(plugin)
    changes = {name: choices.parse(name, text) for name, text in overrides.items()}
    config, of_file = arguments.read_config_file(_CONFIG.value or "default")
    config = choices.with_changes(config, changes, choices.Source.FLAG)
    preview = resolution.resolve(choices.choices_of(config), materials=None)
    of_flags = Design(
        variants=arguments.parse_variants(_VARIANT.value),
        tune=arguments.parse_sweep(_TUNE.value, "tune"),
        sweep=arguments.parse_sweep(_SWEEP.value),
        baseline=_BASELINE.value,
    )
    _check_flags(changes)
    if _LIST_FIELDS.value:
        print(choices.list_fields(preview))
    elif _REPORT.value:
        from normfed import report

        folder = _WORKDIR.value or _REPORT.value[0]
        report.build(_REPORT.value, folder, target=_TARGET.value, baseline=_BASELINE.value)
        _print_results(_REPORT.value, folder, _BASELINE.value)
    elif _STUDY.value:
        from normfed import studies

        print(studies.run(_STUDY.value, _WORKDIR.value or f"runs/{_STUDY.value}", _MNIST.value))
    elif _EVALUATE.value:
        from normfed.cli import evaluation

        print(evaluation.evaluate(_EVALUATE.value, changes, _WORKDIR.value))
    else:
        if _ABLATE.value is not None:  # Its variants take the place of the file's.
            of_file = of_file._replace(variants={}, baseline=None)
        comparison = arguments.merge(of_file, of_flags, changes, _ABLATE.present > 0)
        takes_norm = "model.norm" in chosen_methods(preview, given_model=False)
        holds_a_run = _WORKDIR.value and _holds_a_run(_WORKDIR.value)
        is_varied = comparison.sweep or comparison.variants or _ABLATE.present
        chosen = _CONFIG.value or is_varied or holds_a_run
        if takes_norm and not (chosen or "model.norm" in {*changes, *comparison.tune}):
            comparison = comparison._replace(sweep={"model.norm": _DEFAULT_NORMS})
        _train(config, comparison)


def _holds_a_run(folder: str) -> bool:
    return processes.from_leader(lambda: record.read_record(files.as_path(folder)) is not None)


def _check_flags(changes: dict[str, Value]) -> None:
    """Refuses the flags that would have no effect."""
    if _TARGET.value is not None and not _REPORT.value:
        raise InputError("--target is for --report, which can follow any launch.")
    if _MNIST.value is not None and not _STUDY.value:
        raise InputError("--mnist is for --study=two_clients. To train on it, set data.name.")
    if _ABLATE_LAYERS.present and not _ABLATE.present:
        raise InputError("--ablate_layers is for --ablate=NORM, which names the norm to put in.")
    for use in _REPORT, _STUDY:
        if use.value and changes:
            raise InputError(
                f"--config.{min(changes)} has no effect with --{use.name}. Leave it out."
            )
    of_training: list[flags.FlagHolder] = [_VARIANT, _TUNE, _ABLATE, _CONFIG, _SWEEP, _SWEEP_INDEX]
    unused: list[tuple[flags.FlagHolder, list[flags.FlagHolder]]] = [
        (_REPORT, [*of_training, _EVALUATE, _STUDY]),
        (_STUDY, [*of_training, _EVALUATE, _BASELINE]),
        (_EVALUATE, [*of_training, _BASELINE]),
    ]
    for use, others in unused:
        for other in others:
            if use.value and other.present:
                raise InputError(f"--{other.name} has no effect with --{use.name}. Leave it out.")


def _train(config: ConfigDict, comparison: Design) -> None:
    name = Path(_CONFIG.value or "comparison").stem + "-ablation" * _ABLATE.present
    folder = _WORKDIR.value or f"runs/{name}"
    if _ABLATE.value is not None:
        norm, layers, index = _ABLATE.value, _ABLATE_LAYERS.value, _SWEEP_INDEX.value
        experiment.ablate(config, folder, norm, **comparison._asdict(), layers=layers, index=index)
    elif comparison.variants or comparison.tune:
        experiment.compare(config, folder, **comparison._asdict(), index=_SWEEP_INDEX.value)
    elif comparison.baseline is not None:
        raise InputError("--baseline names a --variant here. For other runs, give it to --report.")
    elif comparison.sweep:
        experiment.sweep(config, folder, comparison.sweep, index=_SWEEP_INDEX.value)
    elif _SWEEP_INDEX.value is not None:
        raise InputError("--sweep_index picks a run of a sweep, but there is no --sweep.")
    else:
        experiment.run(config, folder)
    if processes.is_leader() and _SWEEP_INDEX.value is None:
        _print_results([folder], folder)


def _print_results(sources: list[str], folder: str, baseline: str | None = None) -> None:
    from normfed import report

    summary = report.format_summary(sources, target=_TARGET.value, baseline=baseline)
    print(f"\n{summary}\n\nReport: {folder.rstrip('/')}/report.html")


def _log_briefly() -> None:
    """Shows normfed's progress and any library's warnings, unless `--verbosity` asks for more."""
    package = str(Path(__file__).parents[1])
    handler = absl.logging.get_absl_handler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    if not flags.FLAGS["verbosity"].present:
        handler.addFilter(lambda r: r.levelno > logging.INFO or r.pathname.startswith(package))
