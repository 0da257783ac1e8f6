"""The docs' tables. `BY_NAME` has the functions that return them as Markdown."""

import pandas as pd
from tabulate import DataRow, Line, TableFormat, tabulate

from normfed.metric import scored
from normfed.report import scores
from results.summaries import (
    ACCURACY,
    FAST_HYBRID,
    PUBLISHED,
    cnn_curves,
    curves,
    load,
    over_seeds,
    read,
    read_policies,
    runs_of,
    smoothed,
    tidy,
    variants_of,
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
    "original": "batch norm",
    "norm1 as layer": "batch norm, but for the first convolution's",
    "norm2 as layer": "batch norm, but for the second convolution's",
    "norm3 as layer": "batch norm after the two convolutions only",
    "dense": "batch norm after the dense layer only",
    "backward-mean": "batch norm, with no gradient through the mean",
    "backward-variance": "batch norm, with no gradient through the variance",
    "forward-mean": "batch norm, with the mean moved to the global one",
    "forward-both": "batch norm, with both moments moved to the global ones",
}
RESNET_PARTS = {
    "original": "no stage",
    "norm0 to norm3_2 as layer": "the first stage",
    "norm4_1 to norm6_2 as layer": "the second stage",
    "norm7_1 to norm9_2 as layer": "the last stage",
    "layer": "all stages",
}
HEADLINE = {
    "layer": "`layer`",
    "layer-smoothed": "`layer`, smoothed",
    "whitened": "`whitened`",
    "whitened-smoothed": "`whitened`, smoothed (`best_cnn`)",
    "batch": "`batch`",
    "dense-layer": "`batch`, with `dense:layer`",
    "freeze": "`batch`, with `freeze`",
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
UNSEEN = {"pacs": "A PACS domain", "activity": "A person", "hospitals": "A hospital"}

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


def score(curve: pd.Series) -> str:
    """A run's score, and its standard deviation over the scored rounds."""
    values = scored(curve)
    return f"{values.mean():z.1f} ± {values.std():.1f}"


def difference(curve: pd.Series, baseline: pd.Series) -> str:
    """The score of `curve - baseline`, as far as both runs go."""
    return "" if curve.name == baseline.name else score(curve - baseline)


def lead(mean: float, low: float, high: float) -> str:
    """A paired lead in points, with any 95% interval."""
    ends = "" if pd.isna(low) else f" [{100 * low:z.1f}, {100 * high:z.1f}]"
    return "" if pd.isna(mean) else f"{100 * mean:z.1f}{ends}"


def lead_in(row: pd.Series, column: str = "lead") -> str:
    return lead(row[column], row[f"{column}_low"], row[f"{column}_high"])


def with_spread(row: pd.Series) -> str:
    """The mean and the standard deviation over seeds, from a row of `table.csv`."""
    if not row.finished:
        return "diverged" if row.diverged else "unfinished"
    text = f"{100 * row.accuracy:.1f} ± {100 * row.accuracy_std:.1f}"
    return f"{text}, {row.diverged:.0f} diverged" if row.diverged else text


def rounds_to(percent: float, curve: pd.Series) -> str:
    reached = curve.index[curve >= percent]
    return f"{reached[0]:,}" if len(reached) else "not reached"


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
    return markdown(["Partition", "Published", "Last round", "Best round", "Score"], rows)


def cnn() -> str:
    runs = cnn_curves()
    rows = []
    for name, curve in runs.items():
        figures = [score(curve), difference(curve, runs["layer"])]
        reached = rounds_to(40, smoothed(curve))
        rows.append([row_name(name), PUBLISHED[name.split(",")[0]], *figures, reached])
    header = ["Norm", "Published", "normfed", "Lead over `layer`", "Rounds to 40%"]
    return markdown(header, rows)


def policies() -> str:
    table = read_policies()
    validation = curves(table, "validation/accuracy")
    test, own_classes = curves(table), curves(table, "clients/accuracy_mean")
    rows = []
    for name in POLICIES:
        gain = difference(validation[name], validation["average"])
        rows.append([row_name(name), gain, score(test[name]), score(own_classes[name])])
    header = ["Policy", "Validation lead over `average`", "Test", "Test, own classes"]
    return markdown(header, rows)


def causes() -> str:
    frozen = load("rivals_layers").query("run == 'variant=freeze,seed=0'")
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
        rows.append([row_name(name), *texts])
    header = ["Statistics gap", "Own-data shift", "Probe shift", "Cosine", "Smallest share"]
    return markdown(["Run", *header], rows)


def parts() -> str:
    table, rivals = load("parts"), load("rivals")
    # The two experiments have the same settings, so layer norm is trained once for both.
    is_baseline = rivals["run"].str.startswith("variant=layer,") & (rivals["round"] <= 200)
    rows = _beside_layer_norm(pd.concat([table, rivals[is_baseline]]), PARTS)
    return markdown(["Norms", *_BESIDE_LAYER_NORM], rows)


def resnet_parts() -> str:
    table = load("resnet_parts")
    table["run"] = variants_of(table)
    rows = []
    for name, label in RESNET_PARTS.items():
        rows.append([label])
        for runs in curves(table), curves(table, f"{ACCURACY}_averaged"):
            rows[-1] += [score(runs[name]), difference(runs[name], runs["original"])]
    return markdown(["Layer norm in", "Test", "Lead", "Averaged", "Averaged lead"], rows)


def _beside_layer_norm(table: pd.DataFrame, labels: dict[str, str]) -> list[list[str]]:
    """Returns a row for each variant of `labels` that has finished, with the columns below."""
    summary = scores.summarize(tidy(table)).reindex(list(labels)).query("finished > 0")
    return [
        [
            *(labels[name], f"{row.seeds:.0f}", f"{100 * row.accuracy:.1f}", lead_in(row)),
            *(f"{100 * row.accuracy_averaged:.1f}", lead_in(row, "lead_averaged")),
        ]
        for name, row in summary.iterrows()
    ]


_BESIDE_LAYER_NORM = ["Seeds", "Test", "Lead", "Averaged", "Averaged lead"]


def headline() -> str:
    return markdown(["Norm", *_BESIDE_LAYER_NORM], _beside_layer_norm(load("headline"), HEADLINE))


def ceiling() -> str:
    table = load("ceiling")
    norms = variants_of(table)
    rows = []
    for norm in [name for name in HEADLINE if name in norms.values]:
        own = table[norms == norm]
        figures = [_at_best_epoch(own, metric) for metric in ("accuracy", "accuracy_averaged")]
        rows.append([row_name(norm), str(own["run"].nunique()), *figures])
    return markdown(["Norm", "Seeds", "Test (epoch)", "Averaged (epoch)"], rows)


def _at_best_epoch(runs: pd.DataFrame, metric: str) -> str:
    """The seeds' test scores in the epoch in which their mean validation score is best."""
    epoch = runs.groupby("round")[f"validation/{metric}"].mean().idxmax()
    seeds = 100 * runs.loc[runs["round"] == epoch, f"test/{metric}"]
    return f"{seeds.mean():.1f} ± {seeds.std():.1f} ({epoch})"


def authors_scripts() -> str:
    runs = {
        "the paper's text: 200 images, batch 64": (load("headline"), "variant=layer,seed=1"),
        "the scripts: 400 images, batch 32": (load("authors_scripts"), "seed=1"),
    }
    rows = [
        [label, *(score(curves(table, ACCURACY + form)[run]) for form in ("", "_averaged"))]
        for label, (table, run) in runs.items()
    ]
    return markdown(["A client's work, by", "Test", "Averaged"], rows)


def rivals() -> str:
    labels = {variant: row_name(run) for variant, run in RIVALS.items()}
    return markdown(["Method", *_BESIDE_LAYER_NORM], _beside_layer_norm(load("rivals"), labels))


def full_length() -> str:
    """Scores each run as if it had ended after each of some numbers of rounds."""
    table = read("full_length")
    last, averaged = curves(table), curves(table, f"{ACCURACY}_averaged")
    rows = []
    for norm in last:
        for end in last[norm].dropna().index.intersection([1000, 2500, 5000]):
            texts = [score(runs[norm].loc[:end]) for runs in (last, averaged)]
            rows.append([row_name(norm), f"{end:,}", *texts])
    return markdown(["Norm", "Round", "Test", "Averaged"], rows)


def federations() -> str:
    columns = {}
    for name, label in FEDERATIONS.items():
        table = over_seeds(f"federations_{name}").query("has_global_model")
        columns[label] = {row_name(row.variant): _federation(row) for _, row in table.iterrows()}
    wide = pd.DataFrame(columns).fillna("")
    return markdown(["Method", *wide], wide.reset_index().values.tolist())


def _federation(row: pd.Series) -> str:
    if row.finished < row.seeds:
        return with_spread(row)
    text = f"{100 * row.accuracy:.1f} ({100 * row.accuracy_averaged:.1f})"
    gain = scores.Lead(row.lead, row.lead_low, row.lead_high)
    return text if pd.isna(row.lead) else f"{text}<br>{_marked(gain)}"


def personal() -> str:
    rows = []
    variants = ["layer", "batch", "hybrid", "fedwon", "whitened", "fedbn", "private head"]
    for name in "hospitals", "office":
        runs = runs_of(f"federations_{name}")
        found = scores.summarize(runs).client_mean.reindex(variants)
        means = ["" if pd.isna(mean) else f"{100 * mean:.1f}" for mean in found]
        (gain,) = scores.leads(runs, [("fedbn", "private head")], "client_mean")
        rows.append([FEDERATIONS[name], *means, lead(*gain[:3])])
    header = [*map(row_name, variants[:-1]), "`batch`, private head", "`fedbn`'s lead over that"]
    return markdown(["Federation", *header], rows)


def new_clients() -> str:
    columns = {label: _on_unseen(load(f"new_clients_{name}")) for name, label in UNSEEN.items()}
    wide = pd.DataFrame(columns).fillna("")
    return markdown(["Method", *wide], wide.reset_index().values.tolist())


def _on_unseen(runs: pd.DataFrame) -> dict[str, str]:
    """Each method's score, and its lead over layer norm with or without labels, like the row."""
    by_client = runs.set_index(["seed", "variant", "partition.unseen"]).unstack()
    # A seed counts only if it has finished with every client left out.
    means = {
        form: by_client[f"unseen_accuracy{form}"].mean(axis=1, skipna=False).unstack()
        for form in scores.UNSEEN_FORMS
    }
    cells = {}
    for form, by_seed in means.items():
        baseline = means[form if form == "_tuned" else ""]["layer"]
        ordered = by_seed.reindex(columns=["alone", "layer", "fedwon", "batch", "fedbn"])
        for variant, own in ordered.dropna(axis=1, how="all").items():
            gain = "" if variant == "layer" else f"<br>{_marked(scores.interval(own - baseline))}"
            cells[row_name(variant + form.replace("_", ", "))] = f"{100 * own.mean():.1f}{gain}"
    return cells


def _marked(gain: scores.Lead) -> str:
    """A lead, in bold if its interval excludes zero."""
    mark = "**" if gain.low > 0 or gain.high < 0 else ""
    return f"{mark}{lead(*gain[:3])}{mark}"


def _by_variant(table: pd.DataFrame, field: str, remark: pd.Series | str = "") -> pd.DataFrame:
    texts = table.assign(text=table.apply(with_spread, axis=1) + remark)
    return texts.pivot(index="variant", columns=field, values="text").loc[table.variant.unique()]


def private() -> str:
    table = over_seeds("uploads_private")
    wide = _by_variant(table, "privacy.epsilon", table["privacy.clip_norm"].map(" ({:g})".format))
    header = ["Norm", *(f"Epsilon {epsilon:g}" for epsilon in wide), "No privacy"]
    wide["public"] = over_seeds("uploads_public").set_index("variant").apply(with_spread, axis=1)
    return markdown(header, wide.reset_index().values.tolist())


def faulty() -> str:
    wide = _by_variant(over_seeds("uploads_faulty"), "attack.kind")
    header = ["Aggregator", "No attack", "Means flipped", "Variances times 1,000"]
    return markdown(header, wide[["none", "sign_flip", "variance"]].reset_index().values.tolist())


def compressed() -> str:
    rows = [
        [row.variant, f"{row.upload_bytes / 1e6:.1f}", with_spread(row), lead_in(row)]
        for _, row in over_seeds("uploads_compressed").iterrows()
    ]
    return markdown(["Upload", "MB", "Test accuracy", "Lead, with its 95% interval"], rows)


_TABLES = [headline, ceiling, mcmahan, niid_bench, cnn, policies, causes, parts, resnet_parts]
_TABLES += [authors_scripts, rivals, full_length, federations, personal, new_clients]
_TABLES += [private, faulty, compressed]
BY_NAME = {table.__name__: table for table in _TABLES}
