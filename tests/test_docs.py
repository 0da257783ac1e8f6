"""The docs' links lead somewhere, and the code on the page about methods runs."""

import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

from normfed import experiment, federated, models, ops
from tests.experiment import tiny

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_methods_of_the_page_train_together(registry, tmp_path):
    names = {"nn": nn, "jax": jax, "jnp": jnp, "optax": optax, "__name__": __name__}
    names |= {"federated": federated, "models": models, "ops": ops, "policies": federated.policies}
    for code in re.findall(
        r"(?s)```python\n(.*?)```", (ROOT / "docs/methods.md").read_text("utf-8")
    ):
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
