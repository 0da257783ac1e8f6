"""The floor and the ceiling of a comparison: `partition.local` and `partition.centralized`.

Neither has a server. Each keeps the config of its comparison, so that the report sets it beside the
other variants, and trains as if the fields about the exchange with a server had their defaults.
"""

from normfed.config.fields import FIELDS
from normfed.config.settings import Settings

_OF_THE_EXCHANGE = (
    *("server.", "statistics.", "compression.", "privacy.", "attack."),
    *("client.correction", "model.private"),
)
# The cohorts decide how many steps a client takes, and public examples how the data is read.
_ALWAYS_KEPT = "server.clients_per_round", "privacy.public_data"


def idle_fields(settings: Settings) -> dict[str, str]:
    """For each general field that such a run goes without, the reason."""
    names = [n for n in FIELDS if n.startswith(_OF_THE_EXCHANGE) and n not in _ALWAYS_KEPT]
    if settings.partition.local:
        return dict.fromkeys(names, "under partition.local, nothing is sent to a server")
    if settings.partition.centralized and settings.rules.plain_centralized:
        names.remove("server.average_decay")  # One model has a moving average too.
        reason = "under partition.centralized, nothing is sent to a server"
        return dict.fromkeys([*names, "client.failure_rate"], reason)
    return {}


def in_effect(settings: Settings) -> Settings:
    """The settings that the run trains with."""
    idle = idle_fields(settings)
    return settings | {name: FIELDS[name].default for name in idle} if idle else settings
