"""The opening sentences, on runs that are built to have each cause, and on runs that have none."""

import html
import json
import re
import shlex

import pytest

from normfed import report
from normfed.report import findings, loading
from tests.report.workdirs import tidy, write_diagnostics, write_run, write_seeds

BATCH, LAYER = {"model.norm": "batch"}, [0.80, 0.81, 0.82]


def find(folder):
    return findings.find(loading.with_diagnostics(tidy(folder)))


def compared(root, batch, true, fields=None):
    write_seeds(root, "layer", LAYER[: len(batch)], fields)
    write_seeds(root, "batch", batch, BATCH | (fields or {}), true_statistics=true)


def test_a_loss_that_true_statistics_bring_back(tmp_path):
    compared(tmp_path, [0.60, 0.62, 0.61], [0.78, 0.80, 0.79])
    split, remedy = find(tmp_path)
    assert split.text.startswith("batch trails layer by 20.00 points")
    assert "gains 18.00 points" in split.text and "90% of it. The other 2.00 points" in split.text
    assert "--variant=recompute:model.norm=batch,statistics.policy=recompute" in remedy.command


def test_a_loss_that_lies_in_the_weights(tmp_path):
    compared(tmp_path, [0.60, 0.62, 0.61], [0.59, 0.61, 0.60])
    split, remedy = find(tmp_path)
    assert "loses 1.00 points" in split.text and "none of it comes back" in split.text
    variants = [word for word in shlex.split(remedy.command) if word.startswith("--variant")]
    assert variants == [
        "--variant=batch:model.norm=batch",
        "--variant=layer:model.norm=layer",
        "--variant=freeze:model.norm=batch,statistics.policy=freeze",
    ]


def test_under_privacy_no_policy_is_proposed_that_is_refused_or_changes_nothing(tmp_path):
    compared(tmp_path, [0.60, 0.62, 0.61], [0.78, 0.80, 0.79], {"privacy.clip_norm": 1.0})
    _, remedy = find(tmp_path)
    assert "policy" not in remedy.command and "statistics_share=0.5" in remedy.command


def test_a_remedy_that_has_run_is_reported_and_not_proposed_again(tmp_path):
    compared(tmp_path, [0.60, 0.62, 0.61], [0.60, 0.62, 0.61])
    write_seeds(tmp_path, "frozen", [0.75, 0.77, 0.76], BATCH | {"statistics.policy": "freeze"})
    other = BATCH | {"statistics.policy": "sync", "client.correction": "fedprox"}
    write_seeds(tmp_path, "confounded", [0.9, 0.9, 0.9], other)
    _, remedy = find(tmp_path)
    assert remedy.text.startswith("batch + freeze, with another statistics policy, gains 15.00")
    assert "sync" not in remedy.text and "statistics.policy=hybrid" in remedy.command


@pytest.mark.parametrize("batch", [[0.81, 0.80, 0.82], [0.9, 0.9, 0.9], [0.79]])
def test_no_loss_gets_no_cause_and_no_command(tmp_path, batch):
    compared(tmp_path, batch, [0.95] * 3)
    (finding,) = find(tmp_path)
    assert "no loss to explain" in finding.text and not finding.command


def test_a_loss_that_may_be_chance_asks_for_more_seeds(tmp_path):
    compared(tmp_path, [0.5, 0.85, 0.8], [0.5, 0.85, 0.8])
    (finding,) = find(tmp_path)
    assert "which may be chance" in finding.text and "trained weights" not in finding.text
    assert "seed=0,1,2,3,4,5" in finding.command and "policy" not in finding.command


def test_a_reference_that_differs_in_more_than_its_norm_is_called_so(tmp_path):
    write_seeds(tmp_path, "layer", LAYER, {"client.correction": "fedprox"})
    write_seeds(tmp_path, "batch", [0.6] * 3, BATCH, true_statistics=[0.6] * 3)
    assert "The two also differ in: correction." in find(tmp_path)[0].text


def test_batch_norm_alone_gets_the_command_for_a_reference_with_its_own_settings(tmp_path):
    fields = BATCH | {"data.name": "my data; rm -rf.csv", "client.epochs": 3}
    write_seeds(tmp_path, "batch", [0.6], fields, true_statistics=[0.7])
    (finding,) = find(tmp_path)
    assert (
        "What that costs is not known" in finding.text and "10.00 points (one seed)" in finding.text
    )
    words = shlex.split(finding.command)
    assert {"--config.data.name=my data; rm -rf.csv", "--config.client.epochs=3"} < set(words)
    assert "--variant=layer:model.norm=layer" in words


def test_a_model_that_was_passed_in_python_gets_a_call(tmp_path):
    write_run(tmp_path / "a", extra={"test/accuracy_true_statistics": 0.6}, model="Net()")
    (finding,) = find(tmp_path)
    assert finding.command.startswith("experiment.compare(") and "model=model" in finding.command
    assert "'model.replace_norms': True" in finding.command


def test_true_statistics_from_before_freezing_do_not_count(tmp_path):
    run = write_run(tmp_path / "a", None, BATCH | {"statistics.policy": "freeze"})
    rows = [{"round": 1, "test/accuracy": 0.2, "test/accuracy_true_statistics": 0.3}]
    rows.append({"round": 2, "test/accuracy": 0.9, "test/accuracy_batch_statistics": 0.5})
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert not find(tmp_path) and "true" not in report.format_table(tmp_path)


def test_the_gain_of_server_averaging(tmp_path):
    write_seeds(tmp_path, "a", [0.4, 0.5], averaged=[0.45, 0.55])
    assert "its moving average gains 5.00 points" in find(tmp_path)[0].text


def with_layers(folder, norm, **layers):
    """Each layer has its shift, and its kernel's norm in rounds 1, 2, 3 and 4. A head follows."""
    layers |= {"head": (9.0, [1, 1, 1, 1])}
    run = write_run(folder / norm, [0.5] * 4, {"model.norm": norm})
    rows = [
        {"round": round, "layer": name, "client": 0, "examples": 1}
        | {"weight_norm": float(norms[round - 1]), "probe_mean_shift": shift}
        for round in range(1, 5)
        for name, (shift, norms) in layers.items()
    ]
    write_diagnostics(run, rows)


def test_the_layer_of_most_drift_is_named_and_none_where_there_is_none(tmp_path):
    flat = [1, 1, 1, 1]
    with_layers(tmp_path, "layer", first=(0.01, flat), second=(0.02, flat))
    with_layers(tmp_path, "group", first=(0.7, flat), second=(0.2, flat))
    drift, growth = find(tmp_path)
    assert "most at the layer first, by 0.70 for group" in drift.text
    assert "For layer the clients stay together" in drift.text and "second" not in drift.text
    assert "head" not in drift.text
    assert growth.text.startswith("No weights run away")


@pytest.mark.parametrize(
    ("norms", "said"),
    [
        ([1, 30, 30, 30], "the kernel of second has grown to 30 times"),
        ([1, 1, 2, 4], "by a factor of 4 in the later half"),
        ([1, 2.5, 2.9, 3], "No weights run away: a kernel's norm ends at no more than 3.00"),
        ([1e-4, 0.01, 0.05, 0.1], "No weights run away"),  # a layer that starts at zero
    ],
)
def test_weights_that_run_away(tmp_path, norms, said):
    with_layers(tmp_path, "none", first=(0.0, [1, 1, 1, 1]), second=(0.0, norms))
    assert said in find(tmp_path)[1].text


@pytest.mark.parametrize(
    ("distance", "said"), [(0.9, "lie among the honest ones"), (5.0, "updates stand out most")]
)
def test_faulty_uploads_stand_out_only_if_they_lie_far_off(tmp_path, distance, said):
    run = write_run(tmp_path / "a", fields={"attack.kind": "sign_flip"})
    partition = {"class_names": ["a"], "client_names": ["north", "south"], "faulty": [1]}
    (run / "partition.json").write_text(json.dumps(partition))
    row = {"round": 1, "layer": "dense", "examples": 1, "weight_norm": 1.0}
    honest = {"client": 0, "faulty": False, "upload_distance": 1.0, "upload_cosine": 0.5}
    faulty = {"client": 1, "faulty": True, "upload_distance": distance, "upload_cosine": -1.0}
    write_diagnostics(run, [row | honest, row | faulty])
    (finding,) = find(tmp_path)
    assert "are: south." in finding.text and said in finding.text
    assert "a cosine of -1.00" in finding.text


def test_a_run_that_diverged_is_named_in_the_sentences_and_the_legend(tmp_path):
    compared(tmp_path, [0.6], [0.6])
    status = {"state": "diverged", "round": 1, "client": 0}
    write_run(tmp_path / "none", [], {"model.norm": "none"}, status)
    with_layers(tmp_path, "group", **{"<i>": (0.7, [1, 1, 1, 1])})
    report.build(tmp_path, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "none diverged, from round 1" in page and "none: diverged" in page
    assert "<i>" not in page and "the layer <i>" in html.unescape(page)
    assert page.index("trails") < page.index("<table") < page.index('class="folded"')
    links = set(re.findall(r'href="#(\w+)"', page))
    assert {"scores", "shift", "weights"} <= links <= set(re.findall(r'id="(\w+)"', page))
