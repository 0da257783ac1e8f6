"""The docs' tables. `BY_NAME` has the functions that return them as Markdown."""

from typing import Any

import pandas as pd
from tabulate import DataRow, Line, TableFormat, tabulate

from results.summaries import (
    ACCURACY,
    FAST_HYBRID,
    HERE,
    PUBLISHED,
    by_seed,
    cnn_curves,
    curves,
    interval,
    over_seeds,
    own_data_by_seed,
    paired_difference,
    paired_lead,
    read,
    read_policies,
    rounds_to,
    rounds_trained,
    score,
    smoothed,
)

POLICIES = [
    "average",
    "pooled",
    "recompute",
    "local",
    "fedbn",
    "sync",
    "freeze",
    "shared",
    "hybrid",
    FAST_HYBRID,
]
PARTS = {
    "layer": "layer norm",
    "batch": "batch norm",
    "conv": "batch norm after the two convolutions only",
    "dense": "batch norm after the dense layer only",
    "backward-mean": "batch norm, with no gradient through the mean",
    "backward-variance": "batch norm, with no gradient through the variance",
    "forward-mean": "batch norm, with the mean moved to the global one",
    "forward-both": "batch norm, with both moments moved to the global ones",
}
EARLY_FREEZE = "freeze, from round 101"
RIVALS = {name: name for name in ("layer", "whitened", "fedwon")}
RIVALS |= {"hybrid": FAST_HYBRID, "freeze": EARLY_FREEZE, "hbn": "hbn"}
FEDERATIONS = {
    "hospitals": "Hospitals",
    "writers": "MNIST by writer",
    "office": "Office-Caltech",
    "office_pretrained": "Office-Caltech, pretrained",
    "shakespeare": "Shakespeare",
}
OTHER_NORMS = ["layer", "none", "feature", "fedwon", "fedws"]

# Markdown without padding, like the docs' other tables. Labels align left and numbers right.
_ROW = DataRow("| ", " | ", " |")
MARKDOWN = TableFormat(None, Line("|---|", "", "--:|", ""), None, None, _ROW, _ROW, 0, None)


def row_name(run: str) -> str:
    """Formats a config value as code, and any remark after a comma as text."""
    value, comma, remark = run.partition(",")
    return f"`{value}`{comma}{remark}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    header, *rows = ([text.replace("|", r"\|") for text in row] for row in [header, *rows])
    return tabulate(rows, header, MARKDOWN, stralign=None, disable_numparse=True)


def mcmahan() -> str:
    rows = []
    for name, label, published in ("iid", "IID", "87 or 92"), ("shards", "shards", "664 or 831"):
        runs = curves(read(f"mcmahan_{name}"))
        rows.append([label, published, *(rounds_to(97, runs[rate]) for rate in runs)])
    return markdown(["Partition", "Published", *(f"Rate {rate}" for rate in runs)], rows)


def niid_bench() -> str:
    rows = []
    for name, label, published in (
        ("dirichlet", "Dirichlet 0.5", "68.2 ± 0.7"),
        ("classes", "two classes a client", "49.8 ± 3.3"),
    ):
        curve = curves(read(f"niid_{name}")).squeeze()
        rows.append([label, published, f"{curve.iloc[-1]:.1f}", f"{curve.max():.1f}", score(curve)])
    return markdown(["Partition", "Published", "Last round", "Best round", "Last ten"], rows)


def cnn() -> str:
    runs = cnn_curves()
    rows = []
    for name, curve in runs.items():
        figures = [rounds_trained(curve), score(curve), paired_difference(curve, runs["layer"])]
        reached = rounds_to(40, smoothed(curve))
        rows.append([row_name(name), PUBLISHED[name.split(",")[0]], *figures, reached])
    header = ["Norm", "Published", "Rounds", "normfed", "Lead over `layer`", "Rounds to 40%"]
    return markdown(header, rows)


def _scores(kind: str, table: pd.DataFrame, names: list[str]) -> str:
    """Compares the runs `names` with the first of them."""
    validation = curves(table, "validation/accuracy")
    test, own_classes = curves(table), curves(table, "clients/accuracy_mean")
    rows = []
    for name in names:
        curve = validation[name]
        figures = [
            rounds_trained(curve),
            score(curve),
            paired_difference(curve, validation[names[0]]),
        ]
        rows.append([row_name(name), *figures, score(test[name]), score(own_classes[name])])
    header = [kind, "Rounds", "Validation", f"Lead over `{names[0]}`", "Test"]
    return markdown([*header, "Test, each client's own classes"], rows)


def policies() -> str:
    return _scores("Policy", read_policies(), POLICIES)


def other_norms() -> str:
    return _scores("Norm", read("other_norms"), OTHER_NORMS)


def causes() -> str:
    frozen = pd.read_csv(HERE / "rivals_layers.csv").query("run == 'variant=freeze,seed=0'")
    table = pd.concat(
        [read_policies("_layers"), read("other_norms_layers"), frozen.assign(run=EARLY_FREEZE)]
    )
    ends = table.groupby("run")["round"].transform("max")
    last = table[table["round"] == ends].set_index(["run", "layer"])
    rows = []
    for name in "average", "sync", EARLY_FREEZE, "hybrid", FAST_HYBRID, "layer", "none":
        run = last.loc[name]
        figures = [
            run[["statistics_mean_gap", "statistics_std_gap"]].max(axis=None),
            run["own_mean_shift"]["dense2"],
            run["probe_mean_shift"]["conv2"],
            run["gradient_cosine"][["conv1", "conv2", "dense1"]].abs().max(),
            run["least_weight_share"].min(),
        ]
        texts = ["" if pd.isna(x) else f"{x:.3f}" for x in figures]
        rows.append([row_name(name), f"{run['round'].max():,}", *texts])
    header = ["Statistics gap", "Own-data shift", "Probe shift", "Cosine", "Smallest share"]
    return markdown(["Run", "Round", *header], rows)


def parts() -> str:
    table, rivals = pd.read_csv(HERE / "parts.csv"), pd.read_csv(HERE / "rivals.csv")
    # The two experiments have the same settings, so layer norm is trained once for both.
    is_baseline = rivals["run"].str.startswith("variant=layer,") & (rivals["round"] <= 200)
    rows = _beside_layer_norm(pd.concat([table, rivals[is_baseline]]), PARTS)
    return markdown(["Norms", *_BESIDE_LAYER_NORM], rows)


def _beside_layer_norm(table: pd.DataFrame, labels: dict[str, str]) -> list[list[str]]:
    """Returns a row for each variant of `labels` that has run, with the columns below."""
    last, averaged = by_seed(table, ACCURACY), by_seed(table, f"{ACCURACY}_averaged")
    rows = []
    for name in (name for name in labels if name in last and last[name].count()):
        row = [labels[name], str(last[name].count())]
        for scores in last, averaged:
            lead = "" if name == "layer" else paired_lead(scores[name], scores["layer"])
            row += [f"{scores[name].mean():.1f}", lead]
        rows.append(row)
    return rows


_BESIDE_LAYER_NORM = ["Seeds", "Test", "Lead", "Averaged", "Averaged lead"]


def _rivals(last_round: int) -> list[list[str]]:
    table = pd.read_csv(HERE / "rivals.csv").query(f"round <= {last_round}")
    return _beside_layer_norm(table, {variant: row_name(run) for variant, run in RIVALS.items()})


def rivals() -> str:
    spans = {200: "110 to 200", 500: "410 to 500"}
    rows = [[name, span, *rest] for end, span in spans.items() for name, *rest in _rivals(end)]
    return markdown(["Method", "Rounds", *_BESIDE_LAYER_NORM], rows)


def headline() -> str:
    return markdown(["Method", *_BESIDE_LAYER_NORM], _rivals(500))


def full_length() -> str:
    table = read("full_length")
    last, averaged = curves(table), curves(table, f"{ACCURACY}_averaged")
    rows = []
    for norm in last:
        for end in last[norm].dropna().index.intersection([1000, 2500, 5000]):
            scores = [score(runs[norm].loc[:end]) for runs in (last, averaged)]
            rows.append([row_name(norm), f"{end:,}", *scores])
    return markdown(["Norm", "Round", "Test", "Averaged"], rows)


def federations() -> str:
    columns = {}
    for name, label in FEDERATIONS.items():
        table = over_seeds(f"federations_{name}").query("has_global_model")
        columns[label] = {
            row_name(row.variant): _federation_cell(row) for row in table.itertuples()
        }
    wide = pd.DataFrame(columns).fillna("")
    return markdown(["Method", *wide], wide.reset_index().values.tolist())


def _federation_cell(row: Any) -> str:
    if row.finished < row.seeds:
        return row.score
    scores = f"{100 * row.accuracy:.1f} ({100 * row.accuracy_averaged:.1f})"
    if pd.isna(row.lead):
        return scores
    is_clear = row.lead_low > 0 or row.lead_high < 0
    return f"{scores}<br>**{_lead(row)}**" if is_clear else f"{scores}<br>{_lead(row)}"


def personal() -> str:
    rows, variants = [], ["layer", "batch", "hybrid", "fedwon", "fedbn", "private head"]
    for name in "hospitals", "office":
        scores = own_data_by_seed(f"federations_{name}")
        means = [f"{scores[variant].mean():.1f}" for variant in variants]
        rows.append(
            [FEDERATIONS[name], *means, paired_lead(scores["fedbn"], scores["private head"])]
        )
    header = [*map(row_name, variants[:-1]), "`batch`, private head", "`fedbn`'s lead over that"]
    return markdown(["Federation", *header], rows)


def _by_variant(table: pd.DataFrame, field: str, text: str = "score") -> pd.DataFrame:
    wide = table.pivot(index="variant", columns=field, values=text)
    return wide.loc[table["variant"].unique()]


def private() -> str:
    table = over_seeds("uploads_private")
    table["text"] = table["score"] + table["privacy.clip_norm"].map(" ({:g})".format)
    wide = _by_variant(table, "privacy.epsilon", "text")
    header = ["Norm", *(f"Epsilon {epsilon:g}" for epsilon in wide), "No privacy"]
    wide["public"] = over_seeds("uploads_public").set_index("variant")["score"]
    return markdown(header, wide.reset_index().values.tolist())


def faulty() -> str:
    wide = _by_variant(over_seeds("uploads_faulty"), "attack.kind")
    header = ["Aggregator", "No attack", "Means flipped", "Variances times 1,000"]
    return markdown(header, wide[["none", "sign_flip", "variance"]].reset_index().values.tolist())


def compressed() -> str:
    rows = [
        [row.variant, f"{row.upload_bytes / 1e6:.1f}", row.score, _lead(row)]
        for row in over_seeds("uploads_compressed").itertuples()
    ]
    return markdown(["Upload", "MB", "Test accuracy", "Lead, with its 95% interval"], rows)


def _lead(row: Any) -> str:
    lead, low, high = 100 * row.lead, 100 * row.lead_low, 100 * row.lead_high
    return "" if pd.isna(lead) else f"{lead:z.1f} {interval(low, high)}"


_TABLES = [mcmahan, niid_bench, cnn, policies, other_norms, causes, parts, rivals, headline]
_TABLES += [full_length, federations, personal, private, faulty, compressed]
BY_NAME = {table.__name__: table for table in _TABLES}
