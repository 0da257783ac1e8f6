"""The benchmark for a new accelerator outlives its parts, for which small programs stand in."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import pathlib, sys, time
import first_hour
from absl import flags

flags.FLAGS(["first_hour.py", "--part_minutes=0.05"])
out = pathlib.Path(sys.argv[1])

def part(name, code):
    def measure(run):
        return first_hour.Result([*map(float, run([sys.executable, "-S", "-c", code]).split())])
    return first_hour.Part("cnn", name, measure)

parts = [
    part("job, float32", "print(9, 1, 2, 4)"),
    part("crashes", "import os; os.write(2, b'the cause'); os._exit(3)"),
    part("hangs", "import time; time.sleep(600)"),
    part("babbles", "print('words')"),
    part("counts the lines so far", f"print(0, len(open('{out}/results.md').readlines()))"),
]
assert not first_hour.measure_all(parts, out, out, time.monotonic() + 600)
assert not first_hour.measure_all(parts, out, out, time.monotonic()), "nothing was checked"
assert first_hour.measure_all([parts[0], parts[2], parts[1]], out, out, time.monotonic() + 2)
"""


@pytest.mark.slow
def test_each_row_is_written_at_once_and_no_failure_ends_the_rest(tmp_path):
    benchmarks = Path(__file__).parents[1] / "benchmarks"
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], cwd=benchmarks, check=True)
    _, _, job, crashes, hangs, babbles, counts, _, _, _, late, *_, later = (
        (tmp_path / "results.md").read_text().splitlines()
    )
    assert "| 2 | 1.00 | 9.0 |" in job
    assert "**Failed:** exit status 3" in crashes
    assert (tmp_path / "cnn-crashes.log").read_text() == "the cause"
    assert "**Failed:** stopped at its time limit" in hangs
    assert "**Failed:** ValueError" in babbles
    assert "| 6 | 3.00 |" in counts
    assert late == "No time was left for 5 of the 5 parts."
    assert later == "No time was left for 1 of the 3 parts."
