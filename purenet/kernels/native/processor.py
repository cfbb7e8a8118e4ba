"""The processor that kernels are compiled for, and the register tiles that suit it."""

import dataclasses
import functools

import llvmlite.binding as llvm

_PIPELINE = 8  # Independent sums that keep two multiply-add units of four cycles busy.
_MOST_ROWS = 8  # Each takes one of the general registers, of which x86 has 16.


@dataclasses.dataclass(frozen=True)
class Processor:
    """As LLVM names it. `lanes` is the floats in a vector, and `registers` the vector registers."""

    triple: str
    name: str
    features: str
    lanes: int
    registers: int

    @property
    def has_matrix_unit(self) -> bool:
        """Intel's AMX, which XLA's products use for bfloat16."""
        return "+amx-bf16" in self.features

    @property
    def multiplies_pairs(self) -> bool:
        """Whether it has a fast dot instruction for bfloat16. Beside AMX, it is slower than FMA."""
        return "+avx512bf16" in self.features and not self.has_matrix_unit

    def width(self, channels: int, most: int) -> int:
        """The vectors in a block of channels, up to `most`, with which the blocks end soonest."""

        def cost(width: int) -> int:
            return self.blocks(channels, width) * (width + 1)

        return min(range(1, most + 1), key=cost)

    def tile(self, channels: int, most_rows: int = _MOST_ROWS) -> tuple[int, int]:
        """The rows and vectors of a product's sums that stay in registers."""

        def rows(width: int) -> int:
            return max(min((self.registers - width - 1) // width, most_rows, _MOST_ROWS), 1)

        def cost(width: int) -> tuple[float, int]:
            products, loads = rows(width) * width, rows(width) + width
            cycles = max(products, 1.25 * loads, _PIPELINE)
            return self.blocks(channels, width) * cycles / rows(width), -rows(width)

        width = min(range(1, max(self.registers // 8 + 1, _PIPELINE // most_rows) + 1), key=cost)
        return rows(width), width

    def blocks(self, channels: int, width: int) -> int:
        return -(-channels // (width * self.lanes))


@functools.cache
def host() -> Processor:
    features = llvm.get_host_cpu_features()
    triple = llvm.get_process_triple()
    lanes = 16 if features.get("avx512bw") else 8 if features.get("avx") else 4
    registers = 16 if triple.startswith("x86") and lanes < 16 else 32
    return Processor(triple, llvm.get_host_cpu_name(), features.flatten(), lanes, registers)
