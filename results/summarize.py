"""Keeps the accuracies of an experiment's runs as one small table.

python results/summarize.py WORKDIR OUT.csv
"""

import sys

from normfed import report

if __name__ == "__main__":
    workdir, out = sys.argv[1:]
    metrics = report.load_metrics(workdir).dropna(subset="test/accuracy")
    kept = metrics.filter(regex=r"^(run|round|(test|validation)/accuracy.*)$")
    kept.to_csv(out, index=False, float_format="%.4f")
