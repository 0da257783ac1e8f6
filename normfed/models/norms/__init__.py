"""The values of `model.norm`. Each is one file, which registers itself when it is imported."""

# The order of these imports is the order in which messages and `--list_fields` name the norms.
# ruff: noqa: F401, I001
from normfed.models.norms import none, batch, batch_fixed, batch_renorm, layer, instance, group, rms
from normfed.models.norms import feature, fedwon, fedws, dynamic_tanh, filter_response, whitened
