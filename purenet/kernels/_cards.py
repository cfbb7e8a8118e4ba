"""The NVIDIA architectures that the kernels are written for."""

import dataclasses
from typing import Any

import jax

KIBIBYTE = 1024


@dataclasses.dataclass(frozen=True)
class Card:
    """An architecture, and the bytes of shared memory that one block may use on it."""

    architecture: str
    shared_memory: int
    has_tf32: bool = True  # The interpreter multiplies in full float32.

    @property
    def has_wgmma(self) -> bool:
        return self.architecture == "sm_90"


CARDS = {
    name: Card(name, size * KIBIBYTE)
    for name, size in {
        "sm_80": 163,
        "sm_86": 99,
        "sm_89": 99,
        "sm_90": 227,
        "sm_100": 227,
        "sm_120": 99,
    }.items()
}
HOPPER = CARDS["sm_90"]


def card_of(device: Any) -> Card | None:
    """The card that a JAX device is, or None where the kernels do not claim it."""
    capability = str(getattr(device, "compute_capability", ""))
    return CARDS.get("sm_" + capability.replace(".", ""))


def card_named(name: str) -> Card:
    if (card := CARDS.get(str(name).removesuffix("a"))) is None:
        raise ValueError(f"There are no kernels for {name!r}; choose from {', '.join(CARDS)}")
    return card


def default_device() -> Any:
    """The device that an op runs on unless its operands are committed to another."""
    device = jax.config.jax_default_device
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device
