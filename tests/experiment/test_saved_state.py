import tracemalloc

import jax
import numpy as np
from etils import epath

from normfed import federated
from normfed.federated import state
from normfed.workdir import checkpoints
from tests.federated import toy


def test_a_checkpoint_takes_little_memory_besides_the_state(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_BLOCK_BYTES", 2**20)
    keeps = federated.Transform(lambda *args: args[:2], lambda _: jax.numpy.zeros(2**15))
    federation = toy.federation(upload_transform=keeps)
    fresh, folder = federation.init(toy.initial()), epath.Path(tmp_path)
    clients = {
        3 * i: fresh.initial_client._replace(transform=np.full(2**15, i, "f4")) for i in range(250)
    }
    state_bytes = 250 * 2**17

    tracemalloc.start()
    try:
        arrays = state.save_state(fresh._replace(clients=clients))
        checkpoints.save(folder, checkpoints.Checkpoint(1, arrays, []))
        assert tracemalloc.get_traced_memory()[1] < 0.2 * state_bytes
        restored = state.restore_state(
            1, checkpoints.restore(folder).arrays, fresh, federation.devices
        )
        assert tracemalloc.get_traced_memory()[1] < 1.2 * state_bytes
    finally:
        tracemalloc.stop()
    jax.tree.map(np.testing.assert_array_equal, restored.clients, clients)
