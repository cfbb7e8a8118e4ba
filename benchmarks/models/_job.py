"""What purenet and PyTorch both do in the section `models`."""

import dataclasses
import math

import numpy as np

RANK, LEARNING_RATE = 8, 1e-4


@dataclasses.dataclass(frozen=True)
class Job:
    model: str  # A name on the Hugging Face Hub, or a folder.
    work: str  # "LoRA" or "generation"; or of a classifier, "fine-tuning" or "inference".
    batch_size: int
    width: int  # The tokens of an example, or of a prompt.
    steps: int  # Of training, or of generation, in a turn.
    on_gpu: bool

    @property
    def trains(self) -> bool:
        return self.work in ("LoRA", "fine-tuning")

    @property
    def classifies(self) -> bool:
        return self.work in ("fine-tuning", "inference")

    def tokens(self, vocabulary: int) -> np.ndarray:
        """The prompts, or all examples of a turn with one more token as the last target."""
        rows = self.batch_size * (self.steps if self.trains else 1)
        return np.random.default_rng(0).integers(0, vocabulary, (rows, self.width + self.trains))

    def examples(self, tokens: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The inputs and the targets."""
        inputs = {"input_ids": tokens[:, : self.width]}
        if not self.classifies:
            return inputs, tokens[:, 1:]
        return inputs | {"attention_mask": np.ones_like(inputs["input_ids"])}, tokens[:, -1] % 2


def check_loss(loss: float) -> None:
    if not math.isfinite(loss):
        raise RuntimeError(f"the loss is {loss}")


def checksum(tokens: np.ndarray) -> float:
    """Equal for equal tokens, and exact as a float."""
    return float((tokens.ravel() * np.arange(1, tokens.size + 1)).sum())
