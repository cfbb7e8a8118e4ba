"""The classes of shapes that the kernels claim.

Images are tiny, since a block's code does not depend on their size and the interpreter is slow.
Each class is listed once, for one card and dtype, and each kernel meets every pair of those. Only
the stepping kernels differ between cards: all but Hopper run the code of sm_80.
"""

import jax
import jax.numpy as jnp

from purenet.kernels._settings import CARDS
from tests.kernels.cases import ON_GPU, case

DROPOUT = 0.25
FIRSTS = ("sm_80", "sm_90", "sm_100", "sm_120")  # Of their families.


def soft_gate(a, b):
    return jnp.where(a > b, jnp.tanh(a) * b, jnp.exp(-b) + jnp.sqrt(jnp.abs(a)))


def every_function(a, b):
    smooth = jnp.sin(a) * jnp.cos(b) + jnp.log(a) / b + jax.lax.rsqrt(a) + jnp.square(b) + a**3
    inside = ((a >= 0.5) & ~(b <= 0.5)) | (a < 0)
    return jax.nn.sigmoid(smooth / 8) + jax.nn.relu(a) * inside + jnp.clip(b, 0.25, 4)


def conv(batch, size, ins, taps, outs, **options):
    return case("conv", (batch, size, size, ins), (taps, taps, ins, outs), **options)


def fused(batch, size, ins, taps, outs, window, **options):
    shapes = (batch, size, size, ins), (taps, taps, ins, outs), (outs,)
    return case("conv_relu_pool", *shapes, window=window, **options)


def depthwise(shape, taps, op="conv", **options):
    channels = shape[-1]
    bias = [(channels,)] * (op == "conv_relu_pool")
    return case(op, shape, (taps, taps, 1, channels), *bias, groups=channels, **options)


def in_bfloat16(*cases):
    return [c.to("bfloat16") for c in cases]


DIRECT = fused(17, 2, 1, 3, 32, (2, 2), dropout=DROPOUT)
STEPPING = fused(4, 3, 48, 3, 64, (3, 3), pool_strides=2, pool_padding="SAME")
RESIDENT = fused(19, 2, 32, 3, 64, (2, 2), dropout=DROPOUT)
DEPTHWISE = depthwise((8, 17, 2, 64), 3)  # Two bands.
MAX_POOL = case("max_pool", (1, 3, 3, 64), window=(2, 2), strides=1)
AVG_POOL = case("avg_pool", (1, 3, 3, 64), window=(2, 2), strides=1)
FOLD = case("combine", (8, 64), (8, 1), (64,), op="div")
# With the case that takes the most shared memory. Only Hopper has the resident kernels.
ONE_OF_EACH = [DIRECT, STEPPING, DEPTHWISE, MAX_POOL, AVG_POOL, FOLD]

# Batches that every tile size divides: for the direct, the stepping and the elementwise kernels.
TILED = [
    fused(32, 2, 1, 3, 8, (2, 2)),
    fused(32, 2, 8, 3, 8, (2, 2)),
    case("max_pool", (72, 2, 2, 32), window=(2, 2)),
    case("combine", *[(37, 64)] * 2, op="mul"),
]

ON_HOPPER = [
    DIRECT,
    fused(16, 4, 2, 2, 8, (3, 3), strides=2, pool_strides=2, pool_padding=1),
    case("conv_transpose", (2, 2, 2, 24), (4, 4, 24, 3), strides=2),
    # Stepping.
    STEPPING,
    conv(3, 4, 24, 3, 48, strides=2),
    case("conv", (32, 1, 5, 72), (1, 5, 72, 24)),
    fused(17, 4, 8, 2, 8, (2, 2), dropout=DROPOUT),
    *in_bfloat16(conv(1, 3, 96, 1, 128), fused(32, 3, 24, 1, 48, None)),
    # Resident.
    RESIDENT,
    fused(9, 5, 8, 3, 32, (2, 2), padding="VALID"),
    case("conv", (8, 2, 14, 64), (3, 3, 64, 64)),  # Shared memory holds half of the channels.
    case("conv", (8, 3, 17, 8), (3, 5, 8, 24), padding=((0, 0), (3, 1))),  # Two strips.
    case("conv_transpose", (3, 3, 2, 12), (5, 3, 12, 20), padding="VALID"),
    *in_bfloat16(
        fused(8, 2, 32, 5, 64, (2, 2), dropout=DROPOUT),
        fused(10, 3, 24, 3, 8, None, dropout=DROPOUT),
    ),
    # Depthwise.
    DEPTHWISE,
    depthwise((4, 2, 2, 32), 7),
    depthwise((3, 2, 2, 16), 3, "conv_relu_pool", window=None, dropout=DROPOUT),
    *in_bfloat16(depthwise((5, 3, 9, 96), 3, strides=2)),  # Two strips, and an image left over.
    # Pools and folds.
    MAX_POOL,
    case("max_pool", (33, 3, 3, 3), window=(2, 2), strides=1),
    case("max_pool", (9, 4, 1), window=(2,)),
    case("avg_pool", (32, 4, 4, 24), window=(2, 2)),
    case("avg_pool", (2, 7, 7, 256), window=(7, 7)),
    FOLD,
    case("combine", (3, 5, 10), (5, 10), (3, 1, 1), op="max"),
    case("combine", *[(2100,)] * 6, op="sub"),
    case("combine", *[(130,)] * 33, op="mul"),
    case("combine", (133,), (133,), op=every_function),
    case("combine", (9, 7), (9, 1), (7,), op="sub"),
    case("combine", (520,), (), op="add"),
]
ON_AMPERE = in_bfloat16(
    fused(32, 3, 1, 3, 32, None),
    fused(18, 7, 1, 5, 8, (2, 2), padding="VALID"),
    conv(2, 3, 3, 7, 64, strides=2, padding=3),
    # Stepping.
    STEPPING,
    RESIDENT,
    conv(32, 2, 64, 1, 512, strides=2),
    conv(2, 2, 16, 7, 5),
    conv(5, 5, 7, 2, 1, dilation=2, padding="VALID"),
    # Depthwise, pools and folds.
    depthwise((1, 2, 2, 24), 3, "conv_transpose", strides=(2, 1), dilation=(1, 2), padding=3),
    case("max_pool", (9, 3, 5, 64), window=(3, 3), strides=2, padding=1),
    case("max_pool", (2, 2, 4, 2, 512), window=(2, 2, 2)),
    case("avg_pool", (5, 3, 3, 48), window=(3, 3), strides=1, padding="SAME"),
    case("avg_pool", (1, 4, 1), window=(3,), padding="SAME"),
    case("combine", (19, 784), (19, 1), (784,), (), op="div"),
    case("combine", *[(1100,)] * 3, op="min"),
    case("combine", *[(600,)] * 3, op=soft_gate),
    case("combine", (9, 11), (9, 1), (11,), op="mul"),
)
# Too large to interpret, and hard on the registers. The weights' gradients add up several bands.
ONLY_COMPILED = [
    fused(32, 4, 3, 7, 32, (3, 3), strides=2, pool_strides=2, pool_padding=1),
    conv(512, 32, 32, 3, 64),
    fused(100, 32, 32, 3, 56, None, dropout=DROPOUT),
    fused(127, 28, 3, 5, 24, (2, 2), dropout=DROPOUT),
    fused(4096, 28, 1, 3, 32, (2, 2), dropout=DROPOUT),
    depthwise((128, 28, 28, 240), 5),
    depthwise((64, 56, 56, 144), 3, "conv_relu_pool", window=None, dropout=DROPOUT),
    *in_bfloat16(
        fused(500, 32, 48, 5, 40, None, dropout=DROPOUT),
        depthwise((128, 56, 56, 96), 7),
        depthwise((64, 112, 112, 96), 3, strides=2),
    ),
]
# The older jax is checked because it is the one that runs on an H100.
IS_OLDER_JAX = jax.__version_info__ < (0, 12)


def cases_for(architecture):
    """Those whose values are tested. A card has the time for all of them."""
    if not ON_GPU:
        return ON_HOPPER if architecture == "sm_90" else ON_AMPERE
    narrow = in_bfloat16(*ON_HOPPER, *ON_AMPERE)
    wide = [c.to("float32") for c in narrow] if architecture == "sm_90" else []
    return narrow + wide


def compiled_for(architecture):
    """The first card of a family gets each kernel, and the others one."""
    if IS_OLDER_JAX:
        return [*ONE_OF_EACH, RESIDENT] if architecture == "sm_90" else []
    if architecture == "sm_90":
        return ON_HOPPER + TILED + ONLY_COMPILED
    if architecture == "sm_80":
        return ON_AMPERE + in_bfloat16(TILED[1], MAX_POOL)
    if architecture in FIRSTS:
        return in_bfloat16(*ONE_OF_EACH)
    relatives = [name for name in CARDS if name not in FIRSTS]
    return in_bfloat16(ONE_OF_EACH[relatives.index(architecture) % len(ONE_OF_EACH)])


def in_every_form(case):
    """Whether all tile sizes and tangents are compiled, beyond the kernels of a training step."""
    return case.to("float32") in [*TILED, DEPTHWISE, MAX_POOL]
