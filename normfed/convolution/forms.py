"""Three ways to compute a convolution, and the rule that picks one from the shapes."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Num

from normfed.convolution.fence import fenced

Padding = tuple[tuple[int, int], ...]

_MIN_COLUMNS = 24  # A matrix product with fewer columns leaves the CPU's vector units partly idle.
_CACHED_VALUES = 2**18  # The shifted copies of this many inputs still fit into the CPU's cache.


def conv_general_dilated(
    x: Num[Array, "batch *positions channels"],
    kernel: Num[Array, "*window inputs outputs"],
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    *,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: object = None,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
) -> Num[Array, "batch *out_positions outputs"]:
    """Replaces `lax.conv_general_dilated` in `flax.linen.Conv`. The channels must be last."""
    del dimension_numbers, precision  # Flax always puts channels last, and a CPU has one precision.
    ones = (1,) * (x.ndim - 2)
    strides, dilation = tuple(strides), tuple(rhs_dilation or ones)
    if lhs_dilation and tuple(lhs_dilation) != ones:
        x = lax.pad(x, x.dtype.type(0), [(0, 0, d - 1) for d in (1, *lhs_dilation, 1)])
    if isinstance(padding, str):
        spans = [(size - 1) * d + 1 for size, d in zip(kernel.shape, dilation, strict=False)]
        padding = lax.padtype_to_pads(x.shape[1:-1], spans, strides, padding)
    padding = tuple((low, high) for low, high in padding)

    channels, side = x.shape[-1], min(x.shape[1:-1])
    ordinary = x.ndim == 4 and feature_group_count == 1 and dilation == ones
    if not ordinary or kernel.shape[:2] == ones or (channels >= 128 and side <= 8):
        return by_taps(x, kernel, strides, padding, dilation)
    if channels >= 16 and side >= 8 and strides == ones:
        return by_forward_convolutions(x, kernel, padding)
    return by_patches(_pad(x, padding), kernel, strides)


def by_patches(x: jax.Array, kernel: jax.Array, strides: tuple[int, ...]) -> jax.Array:
    """Convolves by one matrix product of the image's patches with the kernel (im2col).

    This form is the fastest for few input channels. If there are also few filters, the product
    would have too few columns to be efficient. A tile of `down` by `across` neighbouring outputs
    then shares one larger patch, which is multiplied with shifted copies of the kernel. That gives
    the product more columns, and makes the matrix of patches smaller.
    """
    batch, height, width, channels = x.shape
    *size, _, filters = kernel.shape
    rows, columns = (
        (n - k) // s + 1 for n, k, s in zip((height, width), size, strides, strict=True)
    )
    across = _largest_divisor(columns, -(-_MIN_COLUMNS // filters))
    down = _largest_divisor(rows, min(across, 2))
    extra = (down - 1) * strides[0], (across - 1) * strides[1]
    copies = [
        jnp.pad(kernel, ((i, extra[0] - i), (j, extra[1] - j), (0, 0), (0, 0)))
        for i in range(0, extra[0] + 1, strides[0])
        for j in range(0, extra[1] + 1, strides[1])
    ]
    matrix = jnp.stack(copies, 3).reshape(-1, len(copies) * filters)
    # With the matrix transposed, XLA computes its gradient without transposing the much larger
    # patches. The barrier keeps the two transposes from cancelling.
    matrix = lax.optimization_barrier(matrix.T)

    # Each row of a patch is contiguous in memory, so it is gathered as one slice.
    image, top, left, row = jnp.indices(
        (batch, rows // down, columns // across, size[0] + extra[0]), sparse=True
    )
    starts = (image * height + top * down * strides[0] + row) * width + left * across * strides[1]
    patches = _slices(x, starts * channels, (size[1] + extra[1]) * channels)
    y = patches.reshape(-1, matrix.shape[1]) @ matrix.T
    if down > 1:
        tiles = y.reshape(-1, columns // across, down, across * filters)
        y = fenced(lambda tiles: tiles.swapaxes(1, 2), tiles)
    return y.reshape(batch, rows, columns, filters)


def by_taps(
    x: jax.Array,
    kernel: jax.Array,
    strides: tuple[int, ...],
    padding: Padding,
    dilation: tuple[int, ...],
) -> jax.Array:
    """Convolves by one matrix product for each tap, that is, each position within the kernel.

    A tap's product leaves out the outputs for which that tap lies on the padding. So this form is
    the fastest on small feature maps: on a 2x2 map, 5/9 of the multiplications of a 3x3 kernel
    are with padding. It is also the only form that handles every rank, dilation and grouping.
    """
    *size, _, filters = kernel.shape
    axes = zip(x.shape[1:-1], size, strides, padding, dilation, strict=True)
    outputs, reaches = zip(*(_reach(*axis) for axis in axes), strict=True)
    y = jnp.zeros((len(x), *outputs, filters), x.dtype)
    if not all(reaches):
        return y
    # The kernel is cropped and split instead of indexed tap by tap, so that the backward pass
    # writes each weight's gradient only once.
    kernel = kernel[*(slice(min(reach), max(reach) + 1) for reach in reaches)]
    taps = list(itertools.product(*(range(min(reach), max(reach) + 1) for reach in reaches)))
    matrices = jnp.split(kernel.reshape(-1, filters), len(taps))
    for tap, matrix in zip(taps, matrices, strict=True):
        met = [reach[i] for reach, i in zip(reaches, tap, strict=True) if i in reach]
        if len(met) == len(tap):
            reads, margins = zip(*met, strict=True)
            part = x[:, *reads]
            product = _grouped_product(part.reshape(-1, x.shape[-1]), matrix)
            y += jnp.pad(product.reshape(*part.shape[:-1], filters), [(0, 0), *margins, (0, 0)])
    return y


def _reach(
    length: int, size: int, stride: int, padding: tuple[int, int], dilation: int
) -> tuple[int, dict[int, tuple[slice, tuple[int, int]]]]:
    """Works out, along one axis, where each tap lies on the input rather than on the padding.

    Returns:
      The number of outputs, and a dict of the taps that ever lie on the input. For each, it holds
      the slice of the input that the tap reads, and the numbers of outputs at the start and at the
      end to which the tap adds nothing.
    """
    count = (length + sum(padding) - (size - 1) * dilation - 1) // stride + 1
    reach = {}
    for tap in range(size):
        shift = tap * dilation - padding[0]
        if met := [i for i in range(count) if 0 <= i * stride + shift < length]:
            reads = slice(met[0] * stride + shift, met[-1] * stride + shift + 1, stride)
            reach[tap] = reads, (met[0], count - 1 - met[-1])
    return count, reach


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def by_forward_convolutions(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """Uses XLA's convolution at stride 1, also for the input's gradient.

    This form is the fastest for many channels on large feature maps, where the matrix of patches
    would not fit into the CPU's cache.
    """
    return _xla_convolution(x, kernel, padding)


def _forward(x: jax.Array, kernel: jax.Array, padding: Padding) -> tuple[jax.Array, tuple]:
    return _xla_convolution(x, kernel, padding), (x, kernel)


def _backward(padding: Padding, saved: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    edges = zip(kernel.shape, padding, strict=False)
    full = tuple((size - 1 - low, size - 1 - high) for size, (low, high) in edges)
    dx = _xla_convolution(dy, kernel[::-1, ::-1].swapaxes(2, 3), full)
    images = _largest_divisor(len(x), max(_CACHED_VALUES // x[0].size, 1))
    parts = lax.map(
        lambda part: _kernel_gradient(part[0], part[1], kernel.shape[:2], (padding[0], full[1])),
        (x.reshape(-1, images, *x.shape[1:]), dy.reshape(-1, images, *dy.shape[1:])),
    )
    return dx, parts.sum(0)


def _kernel_gradient(x: jax.Array, dy: jax.Array, size: tuple, padding: Padding) -> jax.Array:
    """One matrix product of `x`, shifted for each row of the kernel, with `dy`, for each column.

    A 3x3 kernel then needs three copies of each, where a matrix of patches has nine of `x`.
    `padding` is that of the rows of `x`, and of the columns of `dy`.
    """
    (batch, _, width, channels), (_, height, _, filters) = x.shape, dy.shape
    x, dy = _pad(x, (padding[0], (0, 0))), _pad(dy, ((0, 0), padding[1]))

    row, plane = jnp.indices((size[0], channels * batch), sparse=True)
    planes = fenced(jnp.transpose, x.reshape(-1, channels))
    left = _slices(planes, (plane * x.shape[1] + row) * width, height * width)
    line, column = jnp.indices((batch * height, width), sparse=True)
    right = _slices(dy, (line * dy.shape[2] + column) * filters, size[1] * filters)

    blocks = (left.reshape(size[0] * channels, -1) @ right).reshape(size[0], channels, size[1], -1)
    return fenced(lambda blocks: blocks.swapaxes(1, 2)[:, ::-1], blocks)


by_forward_convolutions.defvjp(_forward, _backward)


def _xla_convolution(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """Calls XLA's convolution with the one order of axes for which it is fast inside a loop.

    The barriers keep XLA from merging the caller's transposes into the convolution, which would
    change that order.
    """

    # A plain vmap would turn this into a grouped convolution, which is slow too.
    @jax.custom_batching.sequential_vmap
    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        dimensions = "NHWC", "HWIO", "NHWC"
        x, kernel = lax.optimization_barrier((x, kernel))
        y = lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=dimensions)
        return lax.optimization_barrier(y)

    return convolve(x, kernel)


def _grouped_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Returns `x @ matrix`, group by group if the matrix has fewer rows than `x` has channels."""
    if len(matrix) == x.shape[1]:
        return x @ matrix
    x = x.reshape(len(x), -1, len(matrix))
    matrix = matrix.reshape(len(matrix), x.shape[1], -1)
    return x * matrix if len(matrix) == 1 else jnp.einsum("ngc,cgf->ngf", x, matrix)


def _slices(x: jax.Array, starts: jax.Array, length: int) -> jax.Array:
    """For each start, a row with that many of the values of `x` as they lie in memory."""
    gather = functools.partial(
        lax.gather,
        start_indices=starts.reshape(-1, 1),
        dimension_numbers=lax.GatherDimensionNumbers((1,), (), (0,)),
        slice_sizes=(length,),
        mode="promise_in_bounds",
    )
    return fenced(lambda x: gather(x.reshape(-1)), x)


def _pad(x: jax.Array, padding: Padding) -> jax.Array:
    if not any(map(any, padding)):
        return x
    edges = [(low, high, 0) for low, high in ((0, 0), *padding, (0, 0))]
    return fenced(lambda x: lax.pad(x, x.dtype.type(0), edges), x)


def _largest_divisor(number: int, most: int) -> int:
    return max(d for d in range(1, most + 1) if number % d == 0)
