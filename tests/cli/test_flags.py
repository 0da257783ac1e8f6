"""The launcher in this process. Devices are set up already, so that step is left out."""

import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import jax
import pytest
from absl import flags
from hatchling import build

from normfed import cli, experiment
from normfed.cli import arguments, backend
from normfed.config import choices as configs
from normfed.experiment import resolution, unused

ROOT = Path(__file__).parents[2]


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Runs a command line, and returns its error message or None."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("NORMFED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backend, "start", lambda: None)

    def run(*words):
        flags.FLAGS.unparse_flags()
        monkeypatch.setattr(sys, "argv", ["launch.py", *words])
        with pytest.raises(SystemExit) as exit:
            cli.run()
        return exit.value.code

    return run


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--config.model.nrom=batch", "Did you mean model.norm? Valid: model.name, model.norm,"),
        ("--config.model.norm=bacth", "'bacth' is not one of: none, batch,"),
        ("--config.rounds=1.5", "rounds='1.5' is not an integer"),
        ("--config.client.learning_rate=nan", "is not a number"),
        ("--config.client.epochs=0", "at least 1"),
        ("--config.data.flip=maybe", "true or false"),
        ("--config=paper", "not one of: activity, best_cnn, default,"),
        ("--sweep=statistics.policy=average,polled", "not one of: average, pooled,"),
        ("--sweep=seed", "must look like"),
        ("--sweep_index=5", "runs 0 to 4"),
        ("--study=scale", "not one of: feature_scaling"),
        ("--report=nowhere", "nowhere"),
        ("--variant=model.norm=batch", "must look like frozen:"),
        ("--variant=a:model.norm", "must look like frozen:"),
        ("--variant=a:model.nrom=layer", "Did you mean model.norm?"),
        ("--tune=client.learning_rate", "--tune=client.learning_rate must look like"),
        ("--tune=client.learning_rate=0.1,1", "--config.data.validation_fraction=0.1"),
        ("--baseline=layer", "give it to --report"),
        ("--evaluate=nowhere", "nowhere"),
        ("--config.partition.alpha=0.5", "partition.kind=classes does not use it"),
        ("--mnist=mnist", "is for --study"),
        ("--target=0.9", "is for --report"),
        ("configs/default.py", "is not a flag"),
        ("--plugin=missing.py", "--plugin=missing.py cannot be imported"),
        ("--plugin=no_such_module", "No module named 'no_such_module'"),
        ("--config.statistics.slow_momentum=0.5", "name that with --plugin"),
    ],
)
def test_a_mistake_gets_one_line_with_the_choices(word, message, launch, tmp_path):
    error = launch(word)
    assert message in error
    assert "\n" not in error
    assert not (tmp_path / "runs").exists()


def test_a_typo_in_a_config_file_gets_one_line(launch, tmp_path):
    text = (ROOT / "configs/default.py").read_text()
    typo = "config = experiment.default_config(); config.model.nrom = 'layer'"
    (tmp_path / "mine.py").write_text(text.replace("return experiment.default_config()", typo))
    error = launch("--config=mine.py")
    assert "nrom" in error
    assert "\n" not in error


def test_every_field_is_listed_with_its_value(launch, capsys):
    assert launch("--list_fields", "--config=paper_vgg11", "--config.seed", "7") is None
    listed = capsys.readouterr().out
    assert all(f"{name} = " in listed for name in configs.all_fields())
    assert "seed = 7\n" in listed
    assert "client.decay_rounds = 1000\n" in listed


def test_the_config_reference_lists_every_field():
    reference = (ROOT / "docs/reference/fields.md").read_text()
    assert configs.list_fields(resolution.resolve({}, None)) in reference


def test_without_a_config_five_norms_are_compared(launch, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(experiment, "sweep", lambda *args, **_: calls.append(args) or sys.exit())
    launch("--config.rounds=3", "--config.data.flip")
    ((config, folder, values),) = calls
    assert (config.rounds, config.data.flip, folder) == (3, True, "runs/comparison")
    assert values == {"model.norm": ["none", "batch", "layer", "instance", "group"]}


def test_without_a_config_a_stored_run_goes_on(launch, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "tests/experiment/formats/4-private", tmp_path / "run")
    calls = []
    monkeypatch.setattr(experiment, "run", lambda *args: calls.append(args) or sys.exit())
    launch("--workdir=run", "--config.rounds=8")
    ((config, folder),) = calls
    assert (config.rounds, folder) == (8, "run")


PRESETS = {  # The rounds, data, model, local epochs and learning rate of the published protocols.
    "activity": (20, "har.npz", "cnn1d", 1, 0.05),
    "best_cnn": (5000, "cifar10", "cnn", 10, 0.01),
    "default": (40, "digits", "small_cnn", 1, 0.05),
    "hospitals": (20, "heart-disease.csv", "mlp", 1, 0.01),
    "mnist_writers": (100, "./mnist", "small_cnn", 1, 0.02),
    "office_caltech": (10, "office-caltech10.npz", "resnet18", 1, 0.01),
    "one_class": (60, "digits", "mlp", 1, 0.05),
    "pacs": (10, "pacs-32.npz", "small_cnn", 1, 0.05),
    "shakespeare": (200, "shakespeare.tsv.gz", "transformer", 1, 0.003),
    "mcmahan_iid": (150, "mnist", "mlp", 1, 0.1),
    "mcmahan_shards": (1000, "mnist", "mlp", 1, 0.1),
    "niid_classes": (50, "cifar10", "cnn", 10, 0.01),
    "niid_dirichlet": (50, "cifar10", "cnn", 10, 0.01),
    "paper_cnn": (5000, "cifar10", "cnn", 10, 0.01),
    "paper_resnet18": (5000, "cifar10", "resnet18", 10, 0.01),
    "paper_vgg11": (5000, "cifar10", "vgg11", 10, 0.01),
}


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.py")), ids=lambda path: path.stem
)
def test_a_preset_has_its_protocol_by_name_and_by_path(path):
    for config in map(arguments.read_config, (path.stem, str(path))):
        found = config.rounds, config.data.name, config.model.name, config.client.epochs
        assert (*found, config.client.learning_rate) == PRESETS[path.stem]
        chosen = configs.choices_of(config)
        unused.check_settings([(chosen, resolution.resolve(chosen, None))], given=())
        is_published = path.stem.startswith(("paper", "best", "mcmahan", "niid"))
        assert ("client.last_batch" in chosen) == is_published
        assert config.client.last_batch == ("short" if is_published else "even")


@pytest.mark.slow
def test_flags_may_leave_a_files_value_idle_but_the_file_itself_may_not(launch, tmp_path):
    text = (ROOT / "configs/default.py").read_text()
    body = "c = experiment.default_config(); c.rounds = 0; c.client.momentum = 0.5; {}return c"
    for name, more in ("sound", ""), ("idle", "c.server.beta2 = 0.5; "):
        content = text.replace("return experiment.default_config()", body.format(more))
        (tmp_path / f"{name}.py").write_text(content)
    adam = "--config.client.optimizer=adam", "--sweep=seed=0", "--sweep_index=0"
    assert launch("--config=sound.py", *adam) is None
    assert launch("--config=sound.py", *adam, "--config.client.momentum=0", "--workdir=b") is None
    assert "momentum is set" in launch("--config=sound.py", *adam, "--config.client.momentum=0.9")
    assert "server.beta2 is set" in launch("--config=idle.py", *adam)
    assert "no effect with --report" in launch("--report=b", "--config.rounds=3")


def test_a_variant_keeps_the_commas_within_a_value():
    words = ["a", "b c: model.trainable=norms,head, client.epochs=2", 'd:model.private="x,y"']
    assert arguments.parse_variants(words) == {
        "a": {},
        "b c": {"model.trainable": "norms,head", "client.epochs": 2},
        "d": {"model.private": "x,y"},
    }


def test_flags_replace_the_parts_of_a_files_comparison_that_they_name(launch, monkeypatch):
    calls = []
    monkeypatch.setattr(experiment, "compare", lambda *_, **k: calls.append(k) or sys.exit())
    launch("--config=one_class", "--config.seed=5", "--baseline=layer")
    launch("--config=one_class", "--variant=a", "--sweep=client.learning_rate=0.5")
    first, second = calls
    assert list(first["variants"]) == ["batch", "frozen batch", "layer"]
    assert (first["sweep"], first["baseline"], len(first["tune"])) == ({}, "layer", 1)
    assert (second["variants"], second["tune"]) == ({"a": {}}, {})
    assert second["sweep"] == {"seed": [0, 1, 2], "client.learning_rate": [0.5]}
    assert "every variant sets it" in launch("--config=one_class", "--config.model.norm=group")
    assert "no effect with --report" in launch("--report=x", "--variant=a")


def test_an_ablation_takes_a_field_that_all_the_further_variants_replace(launch, monkeypatch):
    calls = []
    monkeypatch.setattr(experiment, "ablate", lambda c, *_, **k: calls.append((c, k)) or sys.exit())
    launch("--config.model.norm=group", "--ablate=layer", "--variant=all:model.norm=layer")
    ((config, design),) = calls
    assert (config.model.norm, design["variants"]) == ("group", {"all": {"model.norm": "layer"}})


@pytest.mark.slow
def test_the_command_that_a_report_proposes_runs(launch, capsys, tmp_path):
    words = ["--config.model.name=mlp", "--config.rounds=1", "--config.diagnostics.every=0"]
    # The first run has a setting that only the second uses, and which it could not have by itself.
    words += ["--sweep=compression.kind=none,quantize", "--config.compression.bits=4"]
    assert launch(*words, "--sweep_index=0") is None
    assert launch("--report=runs/comparison") is None
    (command,) = [line for line in capsys.readouterr().out.splitlines() if "launch.py" in line]
    assert launch(*shlex.split(command)[2:], "--sweep_index=3") is None
    result = experiment.load(tmp_path / "runs/try-layer/variant=layer,seed=0")
    assert (result.config.model.name, result.config.model.norm) == ("mlp", "layer")


def test_an_own_model_without_a_config_runs_once(launch, monkeypatch):
    calls = []
    monkeypatch.setattr(experiment, "run", lambda *args: calls.append(args) or sys.exit())
    launch("--config.model.name=tests.experiment.tiny:Tiny")
    assert len(calls) == 1


def test_a_plugin_adds_its_value_and_its_field_to_the_flags(launch, registry, capsys):
    plugins = [f"--plugin={ROOT}/examples/{name}.py" for name in ("own_policy", "own_norm")]
    words = "--config.statistics.slow_momentum=0.5", "--config.model.norm=l1", "--list_fields"
    assert launch(*words, *plugins) is None
    listed = capsys.readouterr().out
    assert "statistics.slow_momentum = 0.5\n    The share of the global statistics that" in listed
    assert "model.l1_epsilon = 1e-05\n    Added to the mean absolute deviation." in listed
    assert "hybrid, hbn, slow." in " ".join(listed.split())
    assert "below 1" in launch(*plugins, "--config.statistics.slow_momentum=1")


@pytest.mark.parametrize(("tasks", "joins"), [("1", False), ("4", True)])
def test_several_slurm_tasks_join_by_themselves(tasks, joins, monkeypatch):
    calls = []
    flags.FLAGS.unparse_flags()
    flags.FLAGS.mark_as_parsed()
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", tasks)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    backend._join_processes()
    assert bool(calls) == joins


@pytest.mark.slow
def test_the_wheel_has_the_presets_and_one_top_level_package(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        assert {name.split("/")[0].partition("-")[0] for name in wheel.namelist()} == {"normfed"}
        assert "normfed/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    program = "from normfed.cli import arguments as a\n"
    program += "print(a._PRESETS, a.read_config('paper_cnn').rounds)"
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path / "site", text=True
    )
    assert output.split() == [str(tmp_path / "site/normfed/configs"), "5000"]


@pytest.mark.slow
def test_the_papers_cnn_learns_on_real_cifar10(real_data, launch, tmp_path, capsys):
    with tarfile.open(real_data / "cifar10-jpeg.tar.xz", "r|xz") as archive:
        for member in archive:  # a tenth of the files is enough for 20 clients
            if member.isfile() and Path(member.name).stem.endswith("0"):
                archive.extract(member, tmp_path, filter="data")
    changes = [
        "data.name=cifar10-jpeg",
        "partition.num_clients=20",
        "rounds=8",
        "diagnostics.every=0",
    ]
    assert launch("--config=configs/paper_cnn.py", *(f"--config.{c}" for c in changes)) is None
    assert experiment.load("runs/paper_cnn").metrics[-1]["test/accuracy"] > 0.15  # chance is 0.1
    assert "runs/paper_cnn/report.html" in capsys.readouterr().out
    assert launch("--report=runs/paper_cnn", "--target=0.11") is None
    assert "11%" in capsys.readouterr().out
