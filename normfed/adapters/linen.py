"""The adapter for Linen models, whose layers it reaches through `nn.intercept_methods`."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext
from jaxtyping import Array, PyTree

from normfed.adapters import variables as flat
from normfed.adapters.base import Inputs
from normfed.adapters.calls import Call, Interceptor, is_transparent
from normfed.adapters.modes import Mode, is_key
from normfed.adapters.variables import Nested, Path, Shapes, Variables
from normfed.config.rules import CURRENT, Rules
from normfed.errors import InputError

Rngs = jax.Array | Mapping[str, jax.Array] | None  # One key, or one for each stream.

_passes = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper:
    """Stands in for a Linen module, and takes `train` however that module learns its mode.

    A subclass may run other layers in place of some of the module's own.
    """

    module: nn.Module
    rules: Rules = CURRENT

    def init(
        self,
        rngs: Rngs,
        x: Inputs,
        train: bool = True,
        *,
        interceptor: Interceptor = Call.unchanged,
    ) -> Mapping[str, PyTree[Array]]:
        """As `nn.Module.init`."""
        with self._running(rngs, train, interceptor) as (module, streams, arguments):
            return module.init(streams, x, **arguments)

    def apply(
        self,
        variables: Mapping[str, PyTree[Array]],
        x: Inputs,
        train: bool = False,
        *,
        rngs: Rngs = None,
        interceptor: Interceptor = Call.unchanged,
        **options: Any,
    ) -> PyTree[Array]:
        """As `nn.Module.apply`."""
        with self._running(rngs, train, interceptor) as (module, streams, arguments):
            return module.apply(variables, x, rngs=streams, **options | arguments)

    def diverts(self, call: Call) -> bool:
        """Whether the call never reaches the layer that it was meant for."""
        return False

    def diverting(self, train: bool) -> contextlib.AbstractContextManager:
        """Sends those calls elsewhere."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _running(
        self, rngs: Rngs, train: bool, interceptor: Interceptor
    ) -> Iterator[tuple[nn.Module, dict[str, jax.Array], dict[str, Any]]]:
        # Flax derives every stream that a model asks for from that of "params".
        given = {} if rngs is None else rngs if isinstance(rngs, Mapping) else {"params": rngs}
        # `nn.jit` would replay an earlier trace of its module, out of an interceptor's reach. A
        # random stream with a name that it has never seen makes it trace again.
        streams = {**given, f"unused {next(_passes)}": jax.random.key(0)}
        mode = Mode(train, next(iter(streams.values())), self.rules)
        module, arguments = _in_mode(self.module, mode)
        mode.is_argument = bool(arguments)
        each = mode.before(lambda c: c.unchanged() if self.diverts(c) else interceptor(c))
        signs = nn.intercept_methods(functools.partial(_with_signs_of, mode))
        with signs, intercepting(each), self.diverting(train):
            yield module, streams, arguments


def wrapped(module: nn.Module | Wrapper, rules: Rules) -> Wrapper:
    return module if isinstance(module, Wrapper) else Wrapper(module, rules)


def forward(
    module: nn.Module | Wrapper,
    rules: Rules,
    variables: Variables,
    x: Inputs,
    train: bool,
    key: jax.Array,
    interceptor: Interceptor,
) -> tuple[Array, Variables]:
    try:
        output, changed = wrapped(module, rules).apply(
            flat.unflatten(variables), x, train, rngs=key, interceptor=interceptor,
            mutable=["batch_stats"],
        )  # fmt: skip
    except flax.errors.ModifyScopeVariableError as error:
        raise InputError(f"The model changes state outside batch_stats: {error}") from error
    return output, flat.flatten(changed)


def flatten(module: nn.Module, variables: Mapping[str, PyTree[Array]]) -> Variables:
    return flat.flatten(variables)


def unflatten(module: nn.Module, variables: Variables | Shapes) -> Nested:
    return flat.unflatten(variables)


def aliases(module: nn.Module) -> dict[Path, tuple[Path, ...]]:
    """A Linen variable has one path, however many layers use it."""
    return {}


def for_evaluation(
    module: nn.Module | Wrapper, rules: Rules, variables: Nested, x: Inputs
) -> nn.Module | Wrapper:
    """The module, with any attribute that holds its mode set to evaluation.

    If Flax's own `apply` still cannot evaluate it on inputs like `x`, it is wrapped.
    """
    if isinstance(module, Wrapper):
        return module
    plain, arguments = _in_mode(module, Mode(False, jax.random.key(0), rules))
    return plain if _flax_evaluates(plain, arguments, variables, x) else Wrapper(module, rules)


def check_uses_batch(module: nn.Module, path: Path, variables: Nested, x: Inputs) -> None:
    """Raises unless the batch norm at `path` takes the batch's moments in Flax's inference too.

    If it does, it writes to its statistics there, and Flax raises.
    """
    if _flax_evaluates(*_in_mode(module, Mode(False, jax.random.key(0), CURRENT)), variables, x):
        raise InputError(
            f"The model's layer {flat.layer_name(path)} learns its mode in a way that normfed "
            "cannot set, and would use the batch in evaluation. Derive it from `train`."
        )


def intercepting(
    interceptor: Interceptor, place: Callable[[], Path] = tuple
) -> contextlib.AbstractContextManager:
    """Sends the calls of all Linen layers through `interceptor`. Paths start with `place()`."""

    def intercept(
        proceed: Callable, args: tuple, kwargs: dict, context: InterceptorContext
    ) -> object:
        layer, scope = context.module, context.module.scope
        if scope is None or context.method_name == "setup" or is_transparent(layer):
            return proceed(*args, **kwargs)

        def get(name: str) -> jax.Array | None:
            # A transform may show a layer variables that cannot be set, as `nn.WeightNorm` does.
            is_ours = scope.is_mutable_collection("batch_stats")
            return scope.get_variable("batch_stats", name) if is_ours else None

        method = inspect.unwrap(context.orig_method.func)  # type: ignore[attr-defined]
        put = functools.partial(scope.put_variable, "batch_stats")
        path = (*place(), *layer.path)
        return interceptor(Call(layer, path, method, proceed, args, kwargs, get, put))

    return nn.intercept_methods(intercept)


def _flax_evaluates(
    module: nn.Module, arguments: Mapping[str, Any], variables: Nested, x: Inputs
) -> bool:
    try:
        jax.eval_shape(functools.partial(module.apply, **arguments), variables, x)
    except (flax.errors.FlaxError, TypeError, ValueError, NameError):
        return False
    return True


def _in_mode(module: nn.Module, mode: Mode) -> tuple[nn.Module, dict[str, bool]]:
    """The module with its attributes in the mode, and the arguments that put it there."""
    parameters = inspect.signature(module.__call__).parameters
    arguments = mode.arguments(module)
    is_open = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())
    # Flax's containers, such as `Sequential`, would hand the argument to a layer that has none.
    is_container = mode.rules.adapter_follows_model and type(module).__module__.startswith("flax.")
    if not arguments and is_open and not is_container:
        return module, {"train": mode.train}
    if "train" in arguments:  # Any other name is then a further switch, with its own default.
        arguments = {"train": mode.train}
    if arguments:  # Flax refuses an optional argument that is also set as an attribute.
        both = mode.attributes(module).keys() & arguments.keys()
        fields = {name: arguments.pop(name) for name in both if parameters[name].default is None}
    else:
        fields = mode.attributes(module, bool | None)
        if not is_open:
            _check_no_other_switch(list(parameters.values())[1:], has_mode=bool(fields))
    own: dict[str, Any] = {name: value for name, value in fields.items() if name in vars(module)}
    return module.clone(**own) if own else module, arguments


def _check_no_other_switch(parameters: list[inspect.Parameter], has_mode: bool) -> None:
    """An unknown flag may be the mode, and the model would train in the one that it defaults to."""
    for each in parameters:
        is_switch = not has_mode and isinstance(each.default, bool | str)
        if not is_key(each.name) and (is_switch or each.default is each.empty):
            raise InputError(
                f"The model's __call__ has the argument {each.name!r}, which normfed cannot fill. "
                "If it is the mode, name it `train`. If not, give it a default, and add `train`."
            )


def _with_signs_of(
    mode: Mode, proceed: Callable, args: tuple, kwargs: dict, context: InterceptorContext
) -> object:
    """Gives a module the answers that it would get in Flax's own training or inference.

    Its scope would give the same ones in both: the adapter always writes to `batch_stats`, and
    derives all random streams from one.
    """
    scope = context.module.scope
    if scope is not None and mode.rules.adapter_follows_model:
        may_change = mode.train or context.module.is_initializing()
        vars(context.module).update(
            is_mutable_collection=lambda col: may_change and scope.is_mutable_collection(col),
            has_rng=lambda name: mode.train,
        )
    return proceed(*args, **kwargs)
