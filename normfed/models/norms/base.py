"""The interface of a norm, and how a model places the one that was chosen."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import Scope
from jaxtyping import Array, Bool, Float

from normfed import kept
from normfed.config import methods
from normfed.errors import InputError, look_up

_DEFAULTS = {"momentum": 0.9, "epsilon": 1e-5}
_UNSET: Any = None


class Site(NamedTuple):
    """A place in a model where a norm may go.

    Attributes:
      name: the name to give the layer.
      shape: the shape of its input, with the batch first and the channels last. Three axes are
        a sequence: (batch, time, features).
      train: whether the model is in training mode.
      epsilon: `model.norm_epsilon`.
      momentum: `model.norm_momentum`.
      num_groups: `model.num_groups`, or else the model's own choice for this place.
      before_relu: whether the model leaves the ReLU at this place to a norm that replaces it.
    """

    name: str
    shape: tuple[int, ...]
    train: bool
    epsilon: float
    momentum: float
    num_groups: int
    before_relu: bool = False


class NormMethod(NamedTuple):
    """What a norm puts into a model. The defaults put in nothing.

    Attributes:
      layer: makes the layer that follows a hidden layer, or None to leave that one unnormalized.
      features: likewise for the classifier's input.
      conv: makes the convolutions that come before a site, with the arguments of `nn.Conv`.
      dense: likewise for dense layers.
      settings: which of a site's `epsilon`, `momentum` and `num_groups` the norm uses. A user who
        sets one of the others is refused.
      sequences: how `layer` treats a sequence. Under "folded" it never sees one, because each time
        step is given to it as an example. Otherwise it gets the sequence, and in evaluation keeps
        the steps "apart" or has them "mixed". A causal model refuses the last.
      replaces_relu: whether the layer is also the activation, at a site that is `before_relu`.
      first_conv: takes the place of `conv` for the convolution that reads the model's input.
    """

    layer: Callable[[Site], nn.Module | None] = lambda site: None
    features: Callable[[Site], nn.Module | None] = lambda site: None
    conv: Callable[..., nn.Module] = nn.Conv
    dense: Callable[..., nn.Module] = nn.Dense
    settings: tuple[str, ...] = ("epsilon", "momentum", "num_groups")
    sequences: Literal["folded", "apart", "mixed"] = "folded"
    replaces_relu: bool = False
    first_conv: Callable[..., nn.Module] | None = None

    @property
    def changes_weights(self) -> bool:
        """Whether it changes the weight layer in front of a site."""
        return (self.conv, self.dense, self.first_conv) != (nn.Conv, nn.Dense, None)

    @property
    def changes_features(self) -> bool:
        """Whether it normalizes the classifier's input."""
        return self.features is not NormMethod().features


@dataclasses.dataclass(frozen=True)
class Norm:
    """A choice of norm. Its methods make layers inside a model's compact `__call__`.

    Models name every layer, because Flax derives initial values from the name: one seed then
    gives the same kernels whatever the norm.

    Attributes:
      kind: a value of `model.norm`.
      momentum: the share of the running statistics that a batch-norm step keeps. Unset, it is
        0.9, or in a swap the old layer's.
      epsilon: added to the variance. Unset, it is 1e-5, or in a swap the old layer's.
      num_groups: group norm's groups in every layer; None for the model's own choice.
      options: (name, value) pairs for the arguments of the norm's factory.
      places: (path, norm) pairs for the sites and weight layers that follow another norm, as
        `model.norm_overrides` gives them.
      keeps_statistics: whether each site without running statistics has constants for those of a
        trained batch norm, as under `model.keep_statistics`. A site always uses those that it finds
        among its variables.
    """

    kind: str = "none"
    momentum: float = _UNSET
    epsilon: float = _UNSET
    num_groups: int | None = None
    options: tuple[tuple[str, object], ...] = ()
    places: tuple[tuple[tuple[str, ...], "Norm"], ...] = ()
    keeps_statistics: bool = False

    def __post_init__(self) -> None:
        look_up("model.norm", self.kind, methods.REGISTRY["model.norm"])
        unset = {name: value for name, value in _DEFAULTS.items() if getattr(self, name) is _UNSET}
        vars(self).update(unset, _unset=tuple(unset))

    @property
    def unset(self) -> tuple[str, ...]:
        """Those of `momentum` and `epsilon` that were not given, and have their defaults."""
        return vars(self)["_unset"]

    def but(self, **fields: object) -> Self:
        """A copy with these fields. Unlike `dataclasses.replace`, it leaves `unset` as it is."""
        other = copy.copy(self)
        vars(other).update(fields)
        return other

    def at(self, name: object) -> "Norm":
        """The norm of the layer that has this name in the module that is running."""
        return next((norm for path, norm in self.places if path == (*path_here(), name)), self)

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

            return _of_layer(layer_class, make_layer, settings)
        made = factory(**options)
        if isinstance(made, nn.Module):
            return _of_layer(type(made), lambda site: factory(**options), ())
        if not isinstance(made, NormMethod):
            raise InputError(
                f"The factory of model.norm={self.kind} must give a Linen module or a "
                f"models.NormMethod, not a {type(made).__name__}."
            )
        return made

    def conv(self, *args: object, **kwargs: object) -> nn.Module:
        """A convolution that the norm follows."""
        return self.at(kwargs.get("name")).method.conv(*args, **kwargs)

    def first_conv(self, *args: object, **kwargs: object) -> nn.Module:
        """As `conv`, for the convolution that reads the model's input."""
        method = self.at(kwargs.get("name")).method
        return (method.first_conv or method.conv)(*args, **kwargs)

    def dense(self, *args: object, **kwargs: object) -> nn.Module:
        """A dense layer that the norm follows."""
        return self.at(kwargs.get("name")).method.dense(*args, **kwargs)

    def __call__(
        self,
        x: Float[Array, "batch *positions channels"],
        train: bool,
        *,
        groups: int,
        name: str,
        mask: Bool[Array, "batch time 1"] | None = None,
        over_time: bool = False,
    ) -> Float[Array, "batch *positions channels"]:
        """Normalizes a hidden layer's output. `groups` is the model's choice for this layer.

        `mask` is false for the padding of a sequence, and has the shape (batch, time, 1).

        A sequence's steps stay apart, as a transformer needs. After a 1-D convolution, set
        `over_time`: the steps then count as an image's pixels do, so no causal model may set it.
        """
        if (other := self.at(name)) is not self:
            return other(x, train, groups=groups, name=name, mask=mask, over_time=over_time)
        if over_time and x.ndim == 3:
            mask = None if mask is None else mask[:, :, None]
            return self(x[:, :, None], train, groups=groups, name=name, mask=mask)[:, :, 0]
        method, shape = self.method, x.shape
        if x.ndim == 3 and method.sequences == "folded":
            mask = None if mask is None else jnp.broadcast_to(mask, (*shape[:2], 1)).reshape(-1, 1)
            x = x.reshape(-1, shape[-1])
        layer = method.layer(self._site(x, train, groups, name))
        return self._at_site(layer, x, train, name, mask).reshape(shape)

    def with_relu(
        self,
        x: Float[Array, "batch *positions channels"],
        train: bool,
        *,
        groups: int,
        name: str,
        pool: Callable[[jax.Array], jax.Array] | None = None,
        over_time: bool = False,
    ) -> Float[Array, "batch *pooled channels"]:
        """Normalizes, and applies ReLU unless the norm has an activation of its own.

        `pool` is a max pooling. It commutes with ReLU and goes first, so that ReLU has less to do.
        """
        if (other := self.at(name)) is not self:
            return other.with_relu(
                x, train, groups=groups, name=name, pool=pool, over_time=over_time
            )
        method, pool = self.method, pool or (lambda x: x)
        if method.replaces_relu:
            layer = method.layer(self._site(x, train, groups, name)._replace(before_relu=True))
            y = pool(self._at_site(layer, x, train, name))
            return nn.relu(y) if layer is None else y
        return nn.relu(pool(self(x, train, groups=groups, name=name, over_time=over_time)))

    def features(
        self, x: Float[Array, "batch *positions channels"], train: bool = False
    ) -> Float[Array, "batch *positions channels"]:
        """Normalizes the classifier's input."""
        site = self._site(x, train, 1, "feature_norm")
        return self._apply(self.method.features(site), x, train, site.name)

    def _site(self, x: jax.Array, train: bool, groups: int, name: str) -> Site:
        return Site(name, x.shape, train, self.epsilon, self.momentum, self.num_groups or groups)

    def _at_site(
        self,
        layer: nn.Module | None,
        x: jax.Array,
        train: bool,
        name: str,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        apply = functools.partial(self._apply, layer, train=train, name=name, mask=mask)
        # A norm that changes the weights also changes what the old statistics were measured on.
        wants = self.keeps_statistics and not self.method.changes_weights
        scope = self._scope_of_constants(name, wants and not isinstance(layer, nn.BatchNorm))
        return kept.around(apply, x, scope, self.epsilon) if scope else apply(x)

    def _scope_of_constants(self, name: str, is_wanted: bool) -> Scope | None:
        if (scope := _scope_here()) is None:
            return None
        has_them = kept.MEAN in scope.get_variable("batch_stats", name, {})
        return scope.push(name, reuse=True) if is_wanted or has_them else None

    def _apply(
        self,
        layer: nn.Module | None,
        x: jax.Array,
        train: bool,
        name: str,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        if layer is None:
            return x
        # Whatever its class, the federated adapter must count it among the norms.
        vars(layer)["is_norm"] = True
        arguments: dict[str, bool | jax.Array] = {**_mode_arguments(layer, train)}
        if mask is not None and "mask" in inspect.signature(layer.__call__).parameters:
            arguments["mask"] = mask
        y = layer(x, **arguments)
        if getattr(y, "shape", None) != x.shape:
            found = f"shape {y.shape}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            raise InputError(
                f"model.norm={self.kind} must return an array of its input's shape {x.shape}, but "
                f"at {name} it returns {found}."
            )
        return y


def path_here() -> tuple[str, ...]:
    """The path of the Linen module that is running."""
    scope = _scope_here()
    return scope.path if scope else ()


def _scope_here() -> Scope | None:
    """Flax finds a new layer's parent in this way, but offers no public name for it."""
    module = nn.module._context.module_stack[-1]
    return None if module is None else module.scope


def example_axes(site: Site) -> tuple[int, ...]:
    """The axes of one example, or of one time step if the site holds a sequence."""
    rank = len(site.shape)
    return (2,) if rank == 3 else tuple(range(1, rank))


def _of_layer(cls: type, make: Callable[[Site], nn.Module], settings: tuple) -> NormMethod:
    """The method of a norm that is only a layer. A norm over the batch needs the batch unfolded."""
    method = NormMethod(make, settings=settings)
    if issubclass(cls, nn.BatchNorm):
        return method._replace(sequences="apart")
    return method._replace(sequences="mixed") if getattr(cls, "mixes_examples", False) else method


def _mode_arguments(layer: nn.Module, train: bool) -> dict[str, bool]:
    """The model's mode, under whichever of the usual names the layer's call takes."""
    modes = dict.fromkeys(["train", "training", "is_training"], train)
    modes |= dict.fromkeys(["use_running_average", "deterministic"], not train)
    takes = inspect.signature(layer.__call__).parameters
    # Flax refuses an argument that is also set as an attribute.
    return {k: v for k, v in modes.items() if k in takes and getattr(layer, k, None) is None}
