"""XLA's limit on how long one CPU device waits for another."""

import os
import subprocess
import sys

import numpy as np
import pytest

from normfed.errors import InputError
from tests.federated import toy

# The second device keeps the first waiting at a collective for longer than XLA's 40 s.
PROGRAM = """
import time
import jax, numpy as np
from normfed import federated
jax.config.update("jax_num_cpu_devices", 8)

def dawdle(x, context):
    wait = lambda client: time.sleep(42 * int(client)) or np.float32(0)
    return x + jax.pure_callback(wait, jax.ShapeDtypeStruct((), "f4"), context.client)

from tests.federated import toy
federation = toy.federation("none", devices=8, transform=dawdle)
print(toy.train(federation, 1, clients=toy.CLIENTS[:2])[1].round)
"""


@pytest.mark.slow
def test_a_plain_program_outlasts_the_limit():
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert printed.strip() == "1"


def test_a_large_client_is_refused_only_if_the_limit_is_in_force(monkeypatch):
    sizes = np.array([10**10, 5])

    def check(devices, max_steps=None):
        toy.federation(devices=devices).check_clients(sizes, 2, 16, 1, max_steps, True)

    check(devices=2)
    monkeypatch.delenv("XLA_FLAGS")
    check(devices=1)
    check(devices=2, max_steps=100)
    with pytest.raises(InputError, match=r"40 s.*before JAX's first array"):
        check(devices=2)
