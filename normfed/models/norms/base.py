"""The interface of a norm, and how a model places the one that was chosen."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from normfed import methods
from normfed.errors import InputError, look_up


class Site(NamedTuple):
    """A place in a model where a norm may go.

    Attributes:
      name: the name to give the layer.
      shape: the shape of its input, with the batch first and the channels last.
      train: whether the model is in training mode.
      epsilon: `model.norm_epsilon`.
      momentum: `model.norm_momentum`.
      num_groups: `model.num_groups`, or else the model's own choice for this place.
    """

    name: str
    shape: tuple[int, ...]
    train: bool
    epsilon: float
    momentum: float
    num_groups: int


class NormMethod(NamedTuple):
    """What a norm puts into a model. The defaults put in nothing.

    Attributes:
      layer: makes the layer that follows a hidden layer, or None to leave that one unnormalized.
      features: likewise for the classifier's input.
      conv: makes the convolutions that come before a site, with the arguments of `nn.Conv`.
      dense: likewise for dense layers.
      settings: which of a site's `epsilon`, `momentum` and `num_groups` the norm uses. A user who
        sets one of the others is warned.
    """

    layer: Callable[[Site], nn.Module | None] = lambda site: None
    features: Callable[[Site], nn.Module | None] = lambda site: None
    conv: Callable[..., nn.Module] = nn.Conv
    dense: Callable[..., nn.Module] = nn.Dense
    settings: tuple[str, ...] = ("epsilon", "momentum", "num_groups")


@dataclasses.dataclass(frozen=True)
class Norm:
    """A choice of norm. Its methods make layers inside a model's compact `__call__`.

    Models name every layer, because Flax derives initial values from the name: one seed then
    gives the same kernels whatever the norm.

    Attributes:
      kind: a key of `NORMS`.
      momentum: the share of the running statistics that a batch-norm step keeps.
      epsilon: added to the variance.
      num_groups: group norm's groups in every layer; None for the model's own choice.
      options: (name, value) pairs for the arguments of the norm's factory.
    """

    kind: str = "none"
    momentum: float = 0.9
    epsilon: float = 1e-5
    num_groups: int | None = None
    options: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        look_up("model.norm", self.kind, NORMS)

    @property
    def method(self) -> NormMethod:
        """What the registered factory gives. A plain layer goes after every hidden layer."""
        factory, options = methods.REGISTRY["model.norm"][self.kind], dict(self.options)
        layer_class = getattr(factory, "func", factory)  # It may be in a `functools.partial`.
        if isinstance(layer_class, type) and issubclass(layer_class, nn.Module):
            # A subclass of a Flax norm gets the same settings as the built-in norms.
            inherited = methods.inherited_attributes(factory)
            settings = tuple(name for name in NormMethod().settings if name in inherited)

            def make_layer(site: Site) -> nn.Module:
                from_site = {name: getattr(site, name) for name in settings}
                return factory(name=site.name, **from_site | options)

            return NormMethod(make_layer, settings=settings)
        made = factory(**options)
        if isinstance(made, nn.Module):
            return NormMethod(lambda site: factory(**options), settings=())
        if not isinstance(made, NormMethod):
            raise InputError(
                f"The factory of model.norm={self.kind} must give a Linen module or a "
                f"models.NormMethod, not a {type(made).__name__}."
            )
        return made

    def conv(self, *args: Any, **kwargs: Any) -> nn.Module:
        """A convolution that the norm follows."""
        return self.method.conv(*args, **kwargs)

    def dense(self, *args: Any, **kwargs: Any) -> nn.Module:
        """A dense layer that the norm follows."""
        return self.method.dense(*args, **kwargs)

    def __call__(self, x: jax.Array, train: bool, *, groups: int, name: str) -> jax.Array:
        """Normalizes a hidden layer's output. `groups` is the model's choice for this layer."""
        return self._apply(self.method.layer, x, train, groups, name)

    def features(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Normalizes the classifier's input."""
        return self._apply(self.method.features, x, train, 1, "feature_norm")

    def _apply(self, make: Callable, x: jax.Array, train: bool, groups: int, name: str) -> Any:
        site = Site(name, x.shape, train, self.epsilon, self.momentum, self.num_groups or groups)
        layer = make(site)
        if layer is None:
            return x
        # Whatever its class, the federated adapter must count it among the norms.
        vars(layer)["is_norm"] = True
        y = layer(x, **_mode_arguments(layer, train))
        if getattr(y, "shape", None) != x.shape:
            found = f"shape {y.shape}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            raise InputError(
                f"model.norm={self.kind} must return an array of its input's shape {x.shape}, but "
                f"at {name} it returns {found}."
            )
        return y


def _mode_arguments(layer: Any, train: bool) -> dict[str, bool]:
    """The model's mode, under whichever of the usual names the layer's call takes."""
    modes = dict.fromkeys(["train", "training", "is_training"], train)
    modes |= dict.fromkeys(["use_running_average", "deterministic"], not train)
    takes = inspect.signature(layer.__call__).parameters
    # Flax refuses an argument that is also set as an attribute.
    return {k: v for k, v in modes.items() if k in takes and getattr(layer, k, None) is None}


class _Descriptions(Mapping[str, str]):
    """A view of the registry that cannot be changed, so that no name is without its layers."""

    def __getitem__(self, name: str) -> str:
        return methods.summary("model.norm", name)

    def __iter__(self) -> Iterator[str]:
        return iter(methods.REGISTRY["model.norm"])

    def __len__(self) -> int:
        return len(methods.REGISTRY["model.norm"])

    def __repr__(self) -> str:
        return repr(dict(self))


# Each value of `model.norm` with a line about it. `experiment.register` adds one.
NORMS: Mapping[str, str] = _Descriptions()
