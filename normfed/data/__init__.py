"""Data sets as NumPy arrays, their partitions into clients, and their scaling and augmentation."""

from normfed.data.arrays import from_arrays
from normfed.data.augmentation import FEATURE_SHIFTS, crop_and_flip, feature_shift
from normfed.data.dataset import Dataset, Split, fingerprint, hold_out
from normfed.data.encoding import encode, refill_gaps
from normfed.data.partitions import PARTITIONS, client_test_sets, partition
from normfed.data.scaling import SCALINGS, Scaling, fit_scaling, scale
from normfed.data.sources import load

__all__ = [
    "FEATURE_SHIFTS",
    "PARTITIONS",
    "SCALINGS",
    "Dataset",
    "Scaling",
    "Split",
    "client_test_sets",
    "crop_and_flip",
    "encode",
    "feature_shift",
    "fingerprint",
    "fit_scaling",
    "from_arrays",
    "hold_out",
    "load",
    "partition",
    "refill_gaps",
    "scale",
]
