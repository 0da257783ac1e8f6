"""What the report makes of an ablation whose scores are written by hand."""

import json
import shlex

import pytest

from normfed import report
from normfed.report import ablation, findings, loading
from tests.report.workdirs import tidy, write_run, write_variant

ORIGINAL = [0.50, 0.60, 0.55]


def write(root, gains, original=ORIGINAL, fields=None):
    """`gains` has what each seed gains, by the replaced layers. A name ends with its depth."""
    for position, (layers, own) in enumerate({"": [0] * len(original), **gains}.items()):
        names = layers.split()
        variant = f"{layers} as layer" if names else "original"
        overrides = ",".join(f"{name}:layer" for name in names)
        replaced = {"norm": "layer", "layers": names, "depths": [int(n[-1]) for n in names]}
        for seed, gain in enumerate(own):
            config = {"seed": seed, "model.norm": "batch", "model.norm_overrides": overrides}
            folder = write_run(
                root / f"{position}-{seed}-{len(fields or {})}",
                [original[seed] + (gain or 0)],
                config | (fields or {}),
                "finished" if gain is not None else {"state": "diverged", "round": 1},
                extra={"test/accuracy_true_statistics": 0.5},
            )
            part = {"variant": variant, "position": position, "baseline": "original"}
            part |= {"fields": ["model.norm_overrides"] * bool(names), "contest": variant}
            part |= {"candidates": {}, "values": {}, "chosen": True}
            part |= {"replaced": replaced if names else None}
            (folder / "comparison.json").write_text(json.dumps(part))


def said(root):
    [finding] = [
        each
        for each in findings.find(loading.with_diagnostics(tidy(root)))
        if not each.text.endswith("diverged, from round 1.")
    ]
    return finding.text, shlex.split(finding.command)


def test_leads_are_paired_and_go_by_depth(tmp_path):
    write(tmp_path, {"n2": [0.09, 0.10, 0.11], "n1": [0.01, -0.01, 0.0]})
    table = ablation.leads(tidy(tmp_path))
    assert list(table.layers) == ["n1", "n2"] and list(table.overrides) == ["n1:layer", "n2:layer"]
    half = 4.302653 * 0.01 / 3**0.5  # The seeds themselves lie 0.05 apart.
    numbers = table[["lead", "lead_low", "lead_high"]].to_numpy().ravel()
    assert numbers == pytest.approx([0, -half, half, 0.1, 0.1 - half, 0.1 + half], abs=1e-6)


def test_the_layer_at_fault_is_named_and_mended(tmp_path):
    gains = {"n1": [0.01, -0.01, 0.0], "n2": [0.09, 0.10, 0.11], "n3": [-0.05, -0.06, -0.07]}
    write(tmp_path, gains, fields={"client.epochs": 3})
    text, command = said(tmp_path)
    assert text.startswith("The norm n2 is at fault: the change to layer gains 10.00 points (95%")
    assert "the best is n1" in text and "Keep n3: as layer it loses 6.00 points" in text
    assert {"--config.model.norm_overrides=n2:layer", "--config.client.epochs=3"} < set(command)
    report.build(tmp_path, tmp_path)
    assert (tmp_path / "figures/ablation.png").exists()
    assert 'id="ablation"' in (tmp_path / "report.html").read_text()


def test_a_sure_but_far_smaller_gain_is_named_and_not_blamed(tmp_path):
    write(tmp_path, {"n1": [0.04, 0.05, 0.06], "n2": [0.29, 0.30, 0.31]})
    text, command = said(tmp_path)
    assert text.startswith("The norm n2 is at fault") and "n1, which gains 5.00" in text
    assert "--config.model.norm_overrides=n2:layer" in command


def test_several_layers_are_mended_together(tmp_path):
    write(tmp_path, {"n1": [0.04, 0.05, 0.06], "n2": [0.09, 0.10, 0.11]})
    text, command = said(tmp_path)
    assert text.startswith("n2 and n1 matter.") and "not yet trained together" in text
    assert "--config.model.norm_overrides=n1:layer,n2:layer" in command


@pytest.mark.parametrize(
    ("gains", "more_seeds"), [([0.2, -0.05, 0.0], True), ([0.0020, 0.0021, 0.0022], False)]
)
def test_a_lead_that_is_unsure_or_tiny_does_not_stand_out(tmp_path, gains, more_seeds):
    write(tmp_path, {"n1": [0.0, 0.001, -0.001], "n2": gains})
    text, command = said(tmp_path)
    assert text.startswith("No layer stands out. The best is n2")
    assert ("--sweep=seed=0,1,2,3,4,5" in text) == more_seeds
    assert "--variant=all:model.norm_overrides=n1:layer,n2:layer" in command


@pytest.mark.parametrize(
    "fields, replaced",
    [
        ({"model.norm": "layer"}, "every norm of the model"),
        ({"model.norm_overrides": "n2:layer,n1:layer"}, "them all"),
        ({"model.norm": "group"}, ""),
        ({"model.norm": "layer", "model.norm_overrides": "n1:batch"}, ""),
        ({"model.norm": "layer", "client.epochs": 7}, ""),
    ],
)
def test_replacing_them_all_is_reported_where_it_was_trained(tmp_path, fields, replaced):
    write(tmp_path, {"n1": [0.0, 0.001, -0.001], "n2": [0.0, -0.001, 0.001]})
    # It scores 0.5 in each seed, which is 0, 10 and 5 points below the original.
    write_variant(tmp_path, "further", [0, 1, 2], {"model.norm": "batch"} | fields)
    text, command = said(tmp_path)
    counts = bool(replaced)
    assert ("Replacing" in text) == counts
    assert (f"Replacing {replaced}, as the variant further does, loses 5.00" in text) == counts
    assert ("--variant=all:model.norm_overrides=n1:layer,n2:layer" in command) != counts


def test_replacing_them_all_changes_nothing_else_of_the_model(tmp_path):
    fields = {"model.norm": "group", "model.norm_epsilon": 0.001}
    write(tmp_path, {"n1": [0.0, 0.001, -0.001]}, fields=fields)
    assert {f"--config.{name}={value}" for name, value in fields.items()} < set(said(tmp_path)[1])


def test_a_stage_can_be_gone_into_and_then_gives_way_to_its_layer(tmp_path):
    stages = {"n1": [0.0, 0.01, -0.01], "n2 n3": [0.10, 0.11, 0.12]}
    write(tmp_path / "a", stages)
    text, _ = said(tmp_path / "a")
    assert "The norms n2 to n3 are at fault" in text and "--ablate_layers=n2,n3" in text
    write(tmp_path / "b", stages | {"n2": [0.0, 0.0, 0.01], "n3": [0.09, 0.10, 0.11]})
    text, command = said(tmp_path / "b")
    assert text.startswith("The norm n3 is at fault") and "--ablate_layers" not in text
    assert "--config.model.norm_overrides=n3:layer" in command
    write(tmp_path / "c", stages | {"n2": [0.0, 0.0, 0.01], "n3": [0.039, 0.04, 0.041]})
    text, command = said(tmp_path / "c")
    assert text.startswith("The norms n2 to n3 are at fault") and "--ablate_layers" not in text
    assert "--config.model.norm_overrides=n2:layer,n3:layer" in command


def test_one_seed_is_called_uncertain_and_a_diverged_variant_unknown(tmp_path):
    write(tmp_path, {"n1": [None], "n2": [0.1]}, original=[0.5])
    text, _ = said(tmp_path)
    assert "One seed cannot tell" in text and "Nothing is known of n1" in text


def test_a_layers_name_stays_text(tmp_path):
    write(tmp_path, {"<b>$x;1": [0.09, 0.10, 0.11]})
    assert "--config.model.norm_overrides=<b>$x;1:layer" in said(tmp_path)[1]
    report.build(tmp_path, tmp_path)
    assert "<b>$x" not in (tmp_path / "report.html").read_text()
