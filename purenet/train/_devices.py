"""The devices and processes that share a run. Each has a part of each batch, and the weights.

With `splits`, it has only a part of the weights too, and XLA gathers each where a step needs it.
With `replicas`, XLA splits nothing: each device runs the program that a single one would.
"""

import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purenet import kernels
from purenet.core import Arrays, Examples, Variables, is_key, is_split, leaves_by_name, on_host

_AXIS = "batch"
_T = TypeVar("_T")
_EXAMPLE = "jax.make_mesh((jax.device_count(),), ('batch',))"


@dataclasses.dataclass(frozen=True)
class Devices:
    """Where a run's arrays go. With no mesh, every method does what one device needs."""

    mesh: Mesh | None = None
    """One automatic axis, so that any layer works unchanged. None is JAX's default device."""
    splits: bool = False
    replicas: int | None = None
    """The number of parts of a batch, if that is fixed whatever the devices are."""

    @classmethod
    def of(cls, mesh: Mesh | None, *, splits: bool = False, replicas: int | None = None) -> Self:
        if mesh is None and splits:
            raise ValueError(
                f"shard_params needs the devices to split the weights over; pass mesh={_EXAMPLE}"
            )
        if mesh is None:
            return cls(replicas=replicas)
        if not isinstance(mesh, Mesh):
            kind = type(mesh).__name__
            raise TypeError(f"mesh must be a mesh of devices, such as {_EXAMPLE}, got {kind}")
        devices = sorted(mesh.devices.flat, key=lambda device: (device.process_index, device.id))
        processes = {device.process_index for device in devices}
        if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
            raise ValueError("mesh must hold devices of every process, or of this one alone")
        if replicas and replicas % mesh.size:
            raise ValueError(
                f"replicas {replicas} does not divide among the mesh's {mesh.size} devices; use a "
                f"mesh whose size divides {replicas}, or other replicas"
            )
        if replicas and splits:
            raise ValueError(
                "replicas cannot go with shard_params, under which the optimizer's sums depend on "
                "the number of devices; leave one of them out"
            )
        automatic = (jax.sharding.AxisType.Auto,)
        return cls(Mesh(np.array(devices), (_AXIS,), axis_types=automatic), bool(splits), replicas)

    @classmethod
    def holding(cls, tree: Any) -> Self:
        """The devices of arrays that span processes. XLA needs no telling of any others."""
        for leaf in jax.tree.leaves(tree):
            if is_split(leaf) and not leaf.is_fully_addressable:
                return cls.of(leaf.sharding.mesh, splits=True)
        return cls()

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def processes(self) -> int:
        return 1 if self.mesh is None or not self.mesh.is_multi_process else jax.process_count()

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files and shows progress."""
        return self.processes == 1 or jax.process_index() == 0

    def check_divides(self, what: str, size: int) -> None:
        if size % (count := self.replicas or self.count):
            among = f"{count} replicas" if self.replicas else f"the mesh's {count} devices"
            other = "other replicas" if self.replicas else "another mesh"
            raise ValueError(
                f"{what} {size} does not divide among {among}; use a multiple, such as "
                f"{-(-size // count) * count}, or {other}"
            )

    def sharding(self, leaf: Any) -> NamedSharding:
        """With `splits`, a leaf is split along its longest axis that divides among the devices."""
        assert self.mesh is not None
        shape = np.shape(leaf) if self.splits and not is_key(leaf) else ()
        if not (sizes := [size for size in shape if size % self.count == 0]):
            return NamedSharding(self.mesh, PartitionSpec())
        return NamedSharding(self.mesh, PartitionSpec(*[None] * shape.index(max(sizes)), _AXIS))

    def device_put(self, tree: Any) -> Any:
        """Places each leaf as `sharding` says. All processes must pass the same values."""
        if self.mesh is None:
            return jax.device_put(tree)

        def put(leaf: Any) -> jax.Array:
            sharding = self.sharding(leaf)
            if getattr(leaf, "sharding", None) == sharding:
                return leaf
            if is_split(leaf) and leaf.is_fully_addressable == (self.processes == 1):
                return jax.device_put(leaf, sharding)
            return _through_host(
                leaf, lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__)
            )

        return jax.tree.map(put, tree)

    def init_sharded(self, function: Callable[[jax.Array], Any], key: jax.Array) -> Any:
        """`function(key)`. With `splits`, each device draws only its own part."""
        if not self.splits:
            return function(key)
        with jax.threefry_partitionable(True):
            return jax.jit(lambda key: self.constrain(function(key)))(self.device_put(key))

    def to_default_device(self, tree: Any) -> Any:
        """The arrays then need no mesh and no other process. With `splits`, they stay split."""
        return tree if self.mesh is None or self.splits else off_mesh(tree, any_mesh=True)

    def constrain(self, tree: Any) -> Any:
        """Under `jit`: keeps `tree` as `device_put` puts it."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, jax.tree.map(self.sharding, tree))

    def constrain_replicated(self, tree: Any) -> Any:
        """Under `jit`: keeps all of `tree` on each device."""
        return Devices(self.mesh).constrain(tree)

    def batch_axis(self, batch: Any) -> contextlib.AbstractContextManager[None]:
        """Under `jit`: tells the kernels how `shard_batch` has placed this batch."""
        if self.mesh is None or self.replicas:
            return contextlib.nullcontext()
        return kernels.batch_axis(None if len(jax.tree.leaves(batch)[0]) % self.count else _AXIS)

    def on_each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Under `jit`: each device runs `function` on whole arguments, to the same results."""
        if self.mesh is None:
            return function
        whole = PartitionSpec()
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False
        )

    def sum_in_order(
        self, terms: Sequence[tuple[int, Callable[[jax.Array], Any]]], true: jax.Array
    ) -> Any:
        """Under `on_each`: `term(0) + term(1) + ...`, with the same bits on any devices.

        `terms` has each function, after how many numbers in a row are its own. In each round, the
        devices compute one term each, and then each adds its own slice of them all to its running
        sum. So a device holds one term at a time.

        XLA rounds an op otherwise when it fuses it with another neighbour, but fuses nothing
        across a conditional. `true` is a condition whose value it cannot know.
        """
        functions = [jax.jit(function) for _, function in terms]  # Each is then traced once.
        shapes, count = jax.eval_shape(functions[0], jnp.int32(0)), self.count
        ends = np.cumsum([length for length, _ in terms])

        def zeros(_: Any = None) -> Any:  # Unlike 0, -0 changes no bit of what is added to it.
            return jax.tree.map(lambda a: jnp.full(a.shape, -0.0, a.dtype), shapes)

        def sliced(leaf: jax.Array) -> jax.Array:
            if count == 1:
                return leaf[None]
            return jnp.pad(leaf.ravel(), (0, -leaf.size % count)).reshape(count, -1)

        def added(total: jax.Array, leaf: jax.Array) -> jax.Array:
            slices = sliced(leaf)
            if count > 1 and leaf.size:
                slices = jax.lax.all_to_all(slices, _AXIS, 0, 0)
            return functools.reduce(jnp.add, slices, total)

        def joined(total: jax.Array, like: Any) -> jax.Array:
            if count > 1 and like.size:
                total = jax.lax.all_gather(total, _AXIS, tiled=True)[: like.size]
            return total.reshape(like.shape)

        def one_round(total: Any, first: jax.Array) -> tuple[Any, None]:
            number = first + jax.lax.axis_index(_AXIS) if count > 1 else first
            branch = jnp.where(true, (number >= ends).sum(), len(terms))
            term = jax.lax.switch(branch, [*functions, zeros], number)
            return jax.tree.map(added, total, term), None

        def whole() -> Any:
            start = jax.tree.map(lambda leaf: sliced(leaf)[0], zeros())
            firsts: Any = np.arange(0, ends[-1], count, dtype=np.int32)
            total, _ = jax.lax.scan(one_round, start, firsts)
            return jax.tree.map(joined, total, shapes)

        return jax.lax.cond(true, whole, zeros)

    def local_slice(self, size: int) -> slice:
        """This process's part of a batch. One that does not divide is computed whole by all."""
        if self.mesh is None or size % self.count:
            return slice(0, size)
        own = np.flatnonzero([d.process_index == jax.process_index() for d in self.mesh.devices])
        return slice(int(own[0]) * size // self.count, int(own[-1] + 1) * size // self.count)

    def shard_batch(self, tree: Any, size: int, axis: int) -> Any:
        """Joins each process's `local_slice` of a batch of `size`, which lies along `axis`."""
        if self.mesh is None:
            return jax.device_put(tree)
        spec = PartitionSpec() if size % self.count else PartitionSpec(*[None] * axis, _AXIS)
        sharding = NamedSharding(self.mesh, spec)

        def put(part: np.ndarray) -> jax.Array:
            shape = (*part.shape[:axis], size, *part.shape[axis + 1 :])
            return jax.make_array_from_process_local_data(sharding, part, shape)

        return jax.tree.map(lambda leaf: _through_host(leaf, put), tree)

    def all_gather(self, *numbers: int) -> np.ndarray:
        """Each process's `numbers`, as (processes, numbers). All must call it together."""
        if self.processes == 1:
            return np.array([numbers])
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(np.array(numbers, np.uint32))

    def from_leader(self, action: Callable[[], bytes | None]) -> bytes:
        """Runs `action` in one process. All get its bytes, or raise its error."""
        if self.processes == 1:
            return action() or b""
        from jax.experimental import multihost_utils

        content, failure = b"", None
        if self.leads:
            try:
                content = action() or b""
            except Exception as error:
                content, failure = str(error).encode(), error
        size, failed = self.all_gather(len(content), failure is not None)[0]
        if size:
            buffer = np.frombuffer(content.ljust(size), np.uint8)
            content = multihost_utils.broadcast_one_to_all(buffer).astype(np.uint8).tobytes()
        if failed:
            raise failure or RuntimeError(f"process 0 failed: {content.decode()}")
        return content

    def ask_leader(self, question: Callable[[], _T]) -> _T:
        """Runs `question` in one process. All get its answer, as JSON holds it."""
        return json.loads(self.from_leader(lambda: json.dumps(question()).encode()))


@contextlib.contextmanager
def own_mesh(mesh: Any) -> Iterator[None]:
    """The context for a run on `mesh`. It hides the caller's mesh, which may have other axes."""
    with contextlib.ExitStack() as stack:
        if mesh is not None:
            stack.enter_context(jax.set_mesh(None))
        # Only process 0 writes JAX's compilation cache. On CPUs, a step that it has loaded from
        # there and that the others have compiled deadlocks.
        if isinstance(mesh, Mesh) and mesh.is_multi_process and jax.default_backend() == "cpu":
            option = "jax_enable_compilation_cache"
            stack.callback(reset_cache)
            stack.callback(jax.config.update, option, jax.config.values[option])
            jax.config.update(option, False)
            reset_cache()
        yield


def off_mesh(tree: Any, *, any_mesh: bool = False) -> Any:
    """Brings to the default device each array that explicit axes split, or that is on any mesh.

    On automatic axes, XLA can run a step wherever the caller has put the weights or the data.
    """

    def moved(leaf: Any) -> Any:
        placed = isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)
        moves = placed and (any_mesh or any(jax.typeof(leaf).sharding.spec))
        return _through_host(leaf, jax.device_put) if moves else leaf

    return jax.tree.map(moved, tree)


def examples_off_mesh(examples: Examples) -> Examples:
    if isinstance(examples, Arrays):
        return dataclasses.replace(examples, tree=off_mesh(examples.tree))
    return examples


def _through_host(leaf: Any, put: Callable[[np.ndarray], jax.Array]) -> jax.Array:
    array = put(on_host(leaf))
    if is_key(leaf):  # NumPy holds only a key's bits.
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
    return array


def warn_of_whole_weights(params: Variables, count: int) -> None:
    leaves = leaves_by_name(params)
    whole = {name: leaf.nbytes for name, leaf in leaves.items() if not is_split(leaf)}
    if count > 1 and sum(whole.values()) > max(sum(a.nbytes for a in leaves.values()) / 2, 2**20):
        warnings.warn(
            f"most weights stay whole on each device, such as {max(whole, key=whole.__getitem__)!r}"
            f", since none of their axes divides by {count}; use another number of devices",
            stacklevel=5,
        )
