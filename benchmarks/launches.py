"""Times the README's first command and the default job, beside another version of normfed.

    git worktree add ../earlier b97209e
    python benchmarks/launches.py ../earlier

The two take turns, first with an empty compilation cache and then with the one that this left.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

JOBS = {"--config=one_class": ["--config=one_class"], "the default job": []}


def launch(checkout: Path, flags: list[str], cache: Path) -> tuple[float, float]:
    """Returns the seconds and the peak memory in GB."""
    environment = os.environ | {"NORMFED_CACHE": str(cache), "PYTHONPATH": str(checkout)}
    with tempfile.TemporaryDirectory() as workdir, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "launch.py", *flags, f"--workdir={workdir}"]
        start = time.perf_counter()
        job = subprocess.Popen(command, cwd=checkout, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(job.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{checkout} fails:\n{log.read()[-2000:]}")
    return seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="a checkout of the version to compare with")
    checkouts = Path(__file__).parents[1], parser.parse_args().other.resolve()
    rows = []
    for job, flags in JOBS.items():
        with tempfile.TemporaryDirectory() as caches:
            for cache in "empty", "warm":
                (ours, memory), (theirs, their_memory) = (
                    launch(checkout, flags, Path(caches, str(i)))
                    for i, checkout in enumerate(checkouts)
                )
                rows.append([job, cache, ours, theirs, ours / theirs, memory, their_memory])
    header = ["Job", "Cache", "Seconds", "The other's", "Ratio", "Peak GB", "The other's"]
    print(tabulate(rows, header, "pipe", floatfmt=["", "", ".0f", ".0f", ".2f", ".2f", ".2f"]))


if __name__ == "__main__":
    main()
