"""The manual's links lead somewhere, it names what exists, and its code and commands run."""

import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from absl import flags
from PIL import Image

from normfed import cli, experiment, federated, models
from normfed.cli import backend
from normfed.config.choices import all_fields
from normfed.report import writer
from tests.data import test_parquet
from tests.experiment import tiny

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = sorted(ROOT.glob("docs/reference/*.md"))
PAGES = sorted({*ROOT.glob("*.md"), *MANUAL, *REFERENCE})
RECIPES = """tutorial comparing tuning sweeps diagnostics ablation tables data text signals
own-model uploads after-training methods cluster ops scores floor new-clients
partitions""".split()  # noqa: SIM905


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", page.read_text("utf-8"))


def launches(script):
    """The flags of each line of a shell script that starts the launcher."""
    start = r"(?:python launch\.py|cluster/\w+\.sbatch|bin/normfed)( .*?)'?$"
    lines = re.findall(start, script.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def launch(monkeypatch, tmp_path, registry):
    """Runs the launcher in this process, in an empty folder that has the clone's examples."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("NORMFED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backend, "start", lambda: None)  # The devices are set up already.
    Path("examples").symlink_to(ROOT / "examples")

    def run(*words):
        flags.FLAGS.unparse_flags()
        monkeypatch.setattr(sys, "argv", ["launch.py", *words])
        with pytest.raises(SystemExit) as exit:
            cli.run()
        assert not exit.value.code, words

    return run


def test_the_notebook_is_made_from_the_tutorial():
    from_page = runpy.run_path(str(ROOT / "docs/site/notebook.py"))["from_page"]
    made = from_page((ROOT / "docs/tutorial.md").read_text("utf-8"))
    assert made == (ROOT / "docs/tutorial.ipynb").read_text("utf-8"), "Run docs/site/notebook.py."


def test_the_reference_has_every_public_module():
    text = "".join(page.read_text("utf-8") for page in REFERENCE)
    shown = re.findall(r"(?m)^::: (\S+)$(?!\n +options:\n +members: false)", text)
    public = [p for p in ROOT.glob("normfed/**/*.py") if "\n__all__ =" in p.read_text("utf-8")]
    assert set(public) <= {Path(importlib.import_module(name).__file__) for name in shown}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_fields_and_scripts_that_a_page_names_exist(page):
    text, fields = page.read_text("utf-8"), {*all_fields(), "statistics.slow_momentum"}
    sections = "partition|client|server|statistics|compression|privacy|attack|compute|evaluation"
    named = set(re.findall(rf"`((?:{sections}|model)\.\w+)[`=]", text))
    assert {
        name for name in named - fields if not name.endswith((".json", ".csv", ".msgpack"))
    } == set()
    for script in re.findall(
        r"(?:benchmarks|results|cluster|examples)/\w+\.(?:py|sh|sbatch)", text
    ):
        assert (ROOT / script).exists()


def test_every_command_resolves(launch):
    """This covers the commands whose data or hardware is not at hand."""
    scripts = [code for page in MANUAL for language, code in blocks(page) if language == "sh"]
    commands = [words for script in scripts for words in launches(script)]
    assert len(commands) > len(RECIPES)
    for words in commands:
        launch(*words, "--list_fields")


def write_stand_ins():
    """Small files with the names and the columns that the recipes read."""
    rng = np.random.default_rng(0)
    patients = {"age": rng.normal(55, 9, 80), "disease": ["no", "yes"] * 40}
    pd.DataFrame(patients | {"hospital": list("aabb") * 20}).to_csv(
        "heart-disease.csv", index=False
    )
    speeches = ["".join(rng.choice(list("to be or not"), 500)) for _ in range(10)]
    roles = pd.DataFrame({"play": "Hamlet", "speaker": list("ABCDEFGHIJ"), "text": speeches})
    roles.to_csv("shakespeare.tsv.gz", sep="\t", index=False)
    signals = {"x_train": rng.normal(size=(40, 16, 6)), "y_train": np.arange(40) % 2}
    np.savez("har.npz", **signals, client_train=np.arange(40) // 20)
    test_parquet.write(Path("PACS/data/train.parquet"), range(40), domain=list("aabb") * 10)
    images = {"x_train": rng.integers(0, 256, (80, 4, 4, 3)), "y_train": np.arange(80) % 2}
    np.savez("pacs-32.npz", **images, client_train=np.repeat(["photo", "cartoon"], 40))
    for i in range(60):
        folder = Path("photos", "train" if i < 50 else "test", "mug" if i % 2 else "bike")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (40, 36, 3), np.uint8)).save(folder / f"{i}.png")


def shortened(words):
    """The same command for two rounds of its last method, since each method compiles anew."""
    if any(word.startswith("--evaluate") for word in words):
        return words
    variants = [word for word in words if word.startswith("--variant=")]
    kept = [
        re.sub(r"^(--sweep=(?!partition.alpha)[\w.]+=).*,", r"\1", word).replace("=0.01,", "=")
        for word in words
        if not word.startswith("--config.rounds=") and word not in variants[:-1]
    ]
    if "--config=one_class" in words:
        kept += ["--variant=layer:model.norm=layer", "--config.seed=0"]
    if any(word.startswith("--ablate=") for word in words):
        kept += ["--ablate_layers=dense", "--config.seed=0"]
    rounds = 3 if "--config.rounds=40" in words else 2  # That launch extends an earlier one.
    return [*kept, f"--config.rounds={rounds}", "--config.diagnostics.every=0"]


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_runs(name, launch, monkeypatch, capsys):
    write_stand_ins()
    if name != "sweeps":  # Drawing the figures takes longer than these runs.
        monkeypatch.setattr(writer, "update", lambda folder: None)
    names, printed = {"__name__": __name__}, ""
    for language, code in blocks(ROOT / f"docs/{name}.md"):
        if language == "python" and name != "methods":  # It would register the plug-in twice.
            exec(code.replace("range(6)", "range(1)"), names)
        elif language == "sh" and not code.startswith(("sbatch", "gcloud")):
            for words in launches(code):
                launch(*shortened(words))
        elif language == "text":
            printed = capsys.readouterr().out
            if "test accuracy" in code:  # The scores are those of more rounds.
                assert re.search(r"test accuracy.*\n.*\d\.\d\d", printed)
            elif name in ("tutorial", "ops"):
                assert code.split() == printed.split()[-len(code.split()) :]
    assert printed
    if name == "sweeps":
        assert Path("runs/alpha/figures/by_setting.png").exists()


@pytest.mark.slow
def test_the_methods_of_the_page_train_together(registry, tmp_path):
    names = {"__name__": __name__}
    for language, code in blocks(ROOT / "docs/methods.md"):
        if language == "python":
            exec(code, names)
    changes = {
        "model.name": "net",
        "statistics.policy": "lagged",
        "client.correction": "pull",
        "compression.kind": "signs",
        "compression.sign_step": 0.02,
        "server.aggregator": "unweighted",
    }
    result = experiment.run(tiny.config(changes), tmp_path, report=False)
    assert result.metrics[-1]["test/accuracy"] > 0.4  # Chance is 0.1.
    # After four rounds of steps of at most 0.02, no bias can be further from zero than 0.08.
    assert 0.02 < abs(result.variables["params"]["classifier"]["bias"]).max() <= 0.0801

    module = models.MLP(3, models.Norm("mean_only"))
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), jnp.ones((2, 5)), True))
    assert federated.adapt(module, shapes, (5,)).layers.batch_only == (("norm1",), ("norm2",))
