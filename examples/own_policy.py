"""A statistics policy of your own, as a plug-in.

python launch.py --plugin=examples/own_policy.py --config=default --workdir=runs/slow \
    --sweep=statistics.policy=average,slow --config.statistics.slow_momentum=0.5
"""

from typing import Annotated, Any

from normfed import experiment
from normfed.federated import Statistics
from normfed.federated.policies import Cohort, Policy, mix, weighted_means


def slow(slow_momentum: Annotated[float, experiment.Range(0, below=1)] = 0.9) -> Policy:
    """The global statistics are a moving average of the cohorts' means.

    Args:
      slow_momentum: the share of the global statistics that a round keeps.
    """

    def aggregate(cohort: Cohort, state: Any) -> tuple[Statistics, Any]:
        means, _ = weighted_means(cohort, state)
        moved = {path: mix(cohort.previous[path], means[path], slow_momentum) for path in means}
        return moved, state

    return Policy(aggregate=aggregate)


experiment.register("statistics.policy", "slow", slow)
