"""How the time and the memory of loading a CSV grow from 100,000 rows to a million.

python benchmarks/tables.py

Each load runs in a process of its own. Importing the libraries is measured apart from the loading,
since that fixed cost would flatter the ratios.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

SIZES = 100_000, 1_000_000
REPEATS = 3


def write(path: Path, rows: int) -> None:
    """Writes 15 columns: a client, a class, categories, whole numbers, and decimals with gaps."""
    rng = np.random.default_rng(0)

    def names(prefix: str, count: int) -> pa.Array:
        return pa.array([f"{prefix} {i}" for i in range(count)]).take(
            rng.integers(count, size=rows)
        )

    columns = {"hospital": names("hospital", 100), "disease": names("stage", 2)}
    columns |= {f"category_{i}": names("kind", 4) for i in range(3)}
    columns |= {f"count_{i}": pa.array(rng.integers(300, size=rows)) for i in range(5)}
    for i in range(5):
        values = rng.normal(100, 20, rows).round(4)
        columns[f"measure_{i}"] = pa.array(values, mask=rng.random(rows) < 0.1)
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def peak_mib() -> float:
    # A child inherits its parent's `ru_maxrss` on Linux, so the kernel's own figure is preferred.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(path: str) -> None:
    start = time.perf_counter()
    from normfed import data
    from normfed.data.tables import examples  # noqa: F401

    imported, before = time.perf_counter(), peak_mib()
    data.load(path, target="disease", client_feature="hospital")
    end, after = time.perf_counter(), peak_mib()
    print(json.dumps([end - imported, after - before, end - start, after]))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{rows}.csv") for rows in SIZES]
        for path, rows in zip(paths, SIZES, strict=True):
            write(path, rows)
        runs = [
            [json.loads(subprocess.check_output([sys.executable, __file__, p])) for p in paths]
            for _ in range(REPEATS)
        ]
    small, large = np.median(runs, axis=0)
    print(f"{'':28}{SIZES[0]:>12,}{SIZES[1]:>12,}{'ratio':>8}")
    names = "loading, seconds", "loading, MiB", "with imports, seconds", "with imports, MiB"
    for name, first, second in zip(names, small, large, strict=True):
        print(f"{name:28}{first:12.2f}{second:12.2f}{second / first:8.1f}")


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
