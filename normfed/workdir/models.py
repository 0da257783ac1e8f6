"""The `.msgpack` files: Flax variables, as `flax.serialization` writes them."""

import zlib
from collections.abc import Mapping
from typing import Any

from etils import epath

from normfed.workdir import files

MODEL, CLIENTS, AVERAGED = "model.msgpack", "clients.msgpack", "averaged.msgpack"


def to_bytes(variables: Mapping[str, object]) -> bytes:
    from flax import serialization  # It loads JAX.

    return serialization.msgpack_serialize(serialization.to_state_dict(variables))


def from_bytes(content: bytes) -> dict[str, Any]:
    """Flax saves a tuple, such as `sow` makes, as a dict with the keys "0", "1" and so on."""
    from flax import serialization

    def with_tuples(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node and node.keys() == set(map(str, range(len(node)))):
            items = tuple(node[str(i)] for i in range(len(node)))
            if not any(isinstance(item, dict) for item in items):  # Those would be modules.
                return items
        return {name: with_tuples(child) for name, child in node.items()}

    return with_tuples(dict(serialization.msgpack_restore(content)))


def write(folder: epath.Path, contents: Mapping[str, Mapping[str, object]]) -> dict[str, int]:
    """Writes each file, and returns the checksums that `status.json` keeps for them."""
    checksums = {}
    for name, variables in contents.items():
        content = to_bytes(variables)
        files.write(folder / name, content)
        checksums[name] = zlib.crc32(content)
    return checksums


def remove(folder: epath.Path) -> None:
    """Removes the files of the global model, which the checkpoint can give again."""
    for name in MODEL, AVERAGED:
        (folder / name).unlink(missing_ok=True)


def read(folder: epath.Path, status: Mapping[str, Any]) -> dict[str, bytes]:
    """The content of a finished run's files, by name, once it is known to be whole."""
    checksums = status.get("checksums", {})
    others = [name for name in (CLIENTS, AVERAGED) if name in checksums or (folder / name).exists()]
    contents = {}
    for name in [MODEL, *others]:
        try:
            contents[name] = (folder / name).read_bytes()
            if name not in checksums:
                from_bytes(contents[name])
            elif checksums[name] != zlib.crc32(contents[name]):
                raise ValueError("its checksum does not match")
        except (FileNotFoundError, ValueError, TypeError) as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise files.DamagedError(folder / name, cause, files.RELAUNCH) from error
    return contents
