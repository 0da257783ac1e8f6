"""What a model predicts, and how that is scored. Each task is one file; see `docs/tasks.md`."""

from normfed.metric import AUPRC, AUROC, CALIBRATION_ERROR, Metric
from normfed.tasks.base import Strata, Task, mean_of_defined, ratio

# The order of these imports is the order in which messages and `--list_fields` name the tasks.
# isort: off
from normfed.tasks.classification import classification
from normfed.tasks.multilabel import multilabel
from normfed.tasks.regression import regression
from normfed.tasks.next_token import next_token
# isort: on

__all__ = [
    "AUPRC",
    "AUROC",
    "CALIBRATION_ERROR",
    "Metric",
    "Strata",
    "Task",
    "classification",
    "mean_of_defined",
    "multilabel",
    "next_token",
    "ratio",
    "regression",
]
