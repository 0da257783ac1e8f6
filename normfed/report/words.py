"""Turns fields, values and lists into the words of labels and sentences."""

import re
from collections.abc import Iterable, Mapping

from normfed.config.fields import Value
from normfed.metric import Metric

_WORDS = {
    "client.epochs": "local epochs",
    "partition.num_clients": "clients",
    "privacy.epsilon": "epsilon",
}
_OBVIOUS = re.compile(r"^(client|statistics|partition|model)\.(?!name$|kind$)|\.(name|kind)$")


def printable(value: object) -> str:
    """Returns the value as one line of text, with any control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def field_text(field: str) -> str:
    """Such as `learning rate` for `client.learning_rate`, and `data` for `data.name`."""
    return _WORDS.get(field) or printable(re.sub(r"[._]", " ", _OBVIOUS.sub("", field)))


def value_text(value: Value) -> str:
    if value is None or value == "":
        return "unset"
    return f"{value:.12g}" if isinstance(value, float) else printable(value)


def describe(values: Mapping[str, Value]) -> str:
    """Such as `learning rate 0.1, not centralized`."""

    def phrase(field: str, value: Value) -> str:
        if isinstance(value, bool):
            return field_text(field) if value else f"not {field_text(field)}"
        return f"{field_text(field)} {value_text(value)}"

    return ", ".join(phrase(field, value) for field, value in values.items())


def joined(*parts: str) -> str:
    """The parts that are not empty, with commas between them."""
    return ", ".join(filter(None, parts))


def listed(names: Iterable[object], last_word: str = "and") -> str:
    """Such as `a, b and c`. Names that have a comma are parted by semicolons."""
    *others, last = map(str, names)
    separator = "; " if any("," in name for name in others) else ", "
    return f" {last_word} ".join(filter(None, [separator.join(others), last]))


def capitalized(text: str) -> str:
    """`str.capitalize` would turn RMSE into Rmse."""
    return text[:1].upper() + text[1:]


def axis(metric: Metric, prefix: str = "") -> str:
    """The label of an axis that shows this metric."""
    return f"{prefix} {metric.label}".strip() + (f" ({metric.unit})" if metric.unit else "")


def score_text(metric: Metric, value: float) -> str:
    """A score as a sentence has it."""
    return metric.format(value) + "%" * metric.is_fraction


def amount(metric: Metric, difference: float) -> str:
    """A difference of scores. One of percentages is in points."""
    return metric.format(difference + 0.0) + " points" * metric.is_fraction
