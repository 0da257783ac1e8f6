"""Renders all the report's files, and fills in the page's template."""

import base64
import importlib.resources

import jinja2
import pandas as pd

from normfed.plotting.sheet import outline
from normfed.plotting.style import styled
from normfed.report import clients, commands, figures, findings, latex, scores, tables, tuning
from normfed.report.grouping import data_name, effective_fields
from normfed.report.words import describe, printable
from normfed.workdir.runs import Run

_SUBTITLE = {
    "data.name": "{}",
    "model.name": "{}",
    "partition.kind": "partition {}",
    "statistics.policy": "policy {}",
    "attack.kind": "attack {}",
    "rounds": "{} rounds",
}


def render(runs: pd.DataFrame) -> dict[str, bytes]:
    """Returns the content of each file by its path, in the order in which to write them."""
    contents, sections = {}, []
    for number, own in enumerate(scores.sections(runs), 1):
        suffix, pictures = f"-section{number}" * (number > 1), {}
        with styled():
            for name, title, caption, sheet in figures.draw(own):
                for kind, content in sheet.render().items():
                    contents[f"figures/{name}{suffix}.{kind}"] = content
                # Only the images are kept, as matplotlib's figure takes far more memory.
                images = list(sheet.panel_images())
                pictures[name] = {
                    "title": title,
                    "caption": caption,
                    "legend": sheet.legend,
                    "images": images,
                }
        sections.append(_section(own) | {"suffix": suffix, "pictures": pictures})
    contents["table.csv"] = tables.as_csv(runs).encode()
    contents["table.tex"] = latex.as_latex(runs).encode()

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        base64=lambda content: base64.b64encode(content).decode(),
        outline=outline,
        printable=printable,
        spans=tables.spans,
    )
    environment.tests["bold"] = lambda text: isinstance(text, tables.Bold)
    source = importlib.resources.files("normfed.report").joinpath("report.html.jinja")
    page = environment.from_string(source.read_text("utf-8")).render(
        sections=sections, downloads={name: contents[name] for name in ("table.csv", "table.tex")}
    )
    return contents | {"report.html": page.encode()}


def _section(runs: pd.DataFrame) -> dict[str, object]:
    first, *others = (effective_fields(run) | {"data.name": data_name(run)} for run in runs.run)
    shared = {
        name: printable(value)
        for name, value in sorted(first.items())
        if all(name in other and other[name] == value for other in others)
    }
    named = {name: form for name, form in _SUBTITLE.items() if shared.get(name, "none") != "none"}
    labelled = runs.drop_duplicates("label").set_index("label")
    metric = scores.headline(runs)
    scored = runs.score.where(runs.state != "diverged").map(metric.format, na_action="ignore")
    listing = runs.assign(
        score=scored.astype(object).fillna(tables.MISSING),
        progress=runs.run.map(_progress),
        faulty=runs.run.map(findings.faulty_clients),
    )
    return {
        "title": runs.section.iloc[0],
        "subtitle": [form.format(shared[name]) for name, form in named.items()],
        "metric": metric.label,
        "headlines": findings.headlines(runs),
        "findings": findings.find(runs),
        "comparisons": tables.comparisons(runs),
        "details": tables.details(runs),
        "clients": clients.table(runs),
        "notes": tables.notes(runs),
        "labelled": labelled.to_dict("index"),
        "colours": dict(zip(runs.method, runs.colour, strict=True)),
        "trials": {label: _trials(row) for label, row in labelled.iterrows() if row.trials},
        "methods": commands.methods_paragraph(runs),
        "commands": commands.rerun(runs),
        "compresses": any(run.config["compression.kind"] != "none" for run in runs.run),
        "exceptions": _lemma_exceptions(runs),
        "runs": listing.to_dict("records"),
        "shared": shared,
    }


def _trials(row: pd.Series) -> list[str]:
    """Every value that was tried for a method, with its validation score."""

    def entry(run: Run, score: float) -> str:
        text = (
            f"{describe(run.tuned)}: {run.state if pd.isna(score) else run.headline.format(score)}"
        )
        return tables.Bold(text) if run.chosen and run.state == "finished" else text

    return list(map(entry, row.trials, tuning.validation_scores(row.trials)))


def _progress(run: Run) -> str:
    if run.state == "diverged":
        client = run.status.get("client")
        where = "the server" if client is None else f"client {client}"
        return f"diverged in round {run.status['round']} on {where}"
    if run.state == "finished":
        return "finished"
    return f"unfinished, at round {run.reached} of {run.config['rounds']}"


def _lemma_exceptions(runs: pd.DataFrame) -> dict[str, list[str]]:
    """Maps each text on where and why the lemma may not apply to the labels that it is about."""
    exceptions: dict[str, list[str]] = {}
    for label, seeds in runs.groupby("label", sort=False):
        layers = max((means.lemma for means in seeds.means), key=len).astype(bool)
        reasons = {
            "not known to be scale-invariant": ~layers["scale_invariant"],
            "the update is not plain SGD": layers["scale_invariant"] & ~layers["lemma_applies"],
        }
        parts = [
            f"{'every layer' if where.all() else ', '.join(layers.index[where])} ({reason})"
            for reason, where in reasons.items()
            if where.any()
        ]
        if parts:
            exceptions.setdefault(printable("; ".join(parts)), []).append(label)
    return exceptions
