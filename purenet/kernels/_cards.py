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
    interpreted: bool = False  # The interpreter multiplies in full float32.

    @property
    def has_wgmma(self) -> bool:
        return self.architecture == "sm_90"


CARDS = {
    name: Card(name, size * KIBIBYTE)
    for name, size in {
        "sm_80": 163,
        "sm_86": 99,
        "sm_87": 163,
        "sm_89": 99,
        "sm_90": 227,
        "sm_100": 227,
        "sm_103": 227,
        "sm_110": 227,
        "sm_120": 99,
        "sm_121": 99,
    }.items()
}
HOPPER = CARDS["sm_90"]


def card_of(device: Any) -> Card | None:
    """The card that a JAX device is, or None where the kernels do not claim it."""
    return _card("sm_" + str(getattr(device, "compute_capability", "")).replace(".", ""))


def _card(name: str) -> Card | None:
    """A card that is not listed runs its family's code, with the least that the family has."""
    family = [card.shared_memory for card in CARDS.values() if card.architecture[:-1] == name[:-1]]
    is_relative = family and name[-1].isdigit()
    return CARDS.get(name) or (Card(name, min(family)) if is_relative else None)


def card_named(name: str) -> Card:
    if (card := _card(str(name).removesuffix("a"))) is None:
        raise ValueError(f"There are no kernels for {name!r}; choose from {', '.join(CARDS)}")
    return card


def default_device() -> Any:
    """The device that an op runs on unless its operands are committed to another."""
    device = jax.config.jax_default_device
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device
