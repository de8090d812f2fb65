"""Small programs that show what a run's model, loss and optimiser compute, without training.

They are compiled only if they are called. Their inputs and keys are fixed, so their results differ
between machines by rounding alone.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from calibrax_fn._contract.facts import Facts, traced_facts
from calibrax_fn._losses.params.containers import table_sizes
from calibrax_fn._losses.params.marks import NEW_PARAMS
from calibrax_fn._losses.transforms.calling import call_loss
from calibrax_fn._training.inputs.examples import is_class_labels
from calibrax_fn._training.model.forward import forward
from calibrax_fn._training.sharding.layout import shard
from calibrax_fn._training.state import TrainState, optimizer_step, packed, unpacked
from calibrax_fn._training.step import StepConfig

_LOSS_ROWS = 32
_UPDATES = 32
# The steps at which a schedule is read.
_STEPS = np.unique(np.geomspace(1, 10**7, 128).astype(np.int32)) - 1


class ModelOutputs(NamedTuple):
    """The result of one forward pass."""

    batch: PyTree  # After augmentation.
    emb: PyTree
    model_state: PyTree


class Probes(NamedTuple):
    """The compiled probes of one step's model, loss and optimiser."""

    model: Callable[..., ModelOutputs]
    loss: Callable[..., Array]
    optimizer: Callable[..., Array]


def make_probes(config: StepConfig) -> Probes:
    """Build the probes once per `train_epoch`, so that later calls of `fit` compile nothing."""
    # These run for microseconds, so there is no point in optimising them.
    jit_unoptimised = functools.partial(
        jax.jit, compiler_options={"xla_backend_optimization_level": 0}
    )
    return Probes(
        model=jax.jit(functools.partial(_model, config), static_argnames=("inference", "augment")),
        loss=jit_unoptimised(functools.partial(_loss, config)),
        optimizer=jit_unoptimised(functools.partial(_optimizer, config), static_argnums=(0, 1)),
    )


def _key(seed: Any = 0) -> Array:
    return jax.random.key(seed, impl="threefry2x32")


def _model(
    config: StepConfig,
    state: TrainState,
    batch: PyTree,
    seed: Any = 0,
    *,
    inference: bool = False,
    augment: bool = True,
) -> ModelOutputs:
    """One forward pass. `seed` changes the model's key, but not the augmentation's."""
    if augment and config.augment is not None:
        batch = config.augment(batch, _key())
    # Mixed precision casts weights and inputs to one dtype, and the model may rely on that.
    # Float32 does so too, and rounds far less.
    dtype = None if config.compute_dtype is None else jnp.float32
    emb, model_state = forward(
        state, state.model, batch, _key(seed + 1), inference=inference, compute_dtype=dtype
    )
    return shard(config.layout, ModelOutputs(batch, emb, packed(model_state)))


def loss_facts(
    config: StepConfig, state: TrainState, batch: PyTree, labels: PyTree
) -> tuple[Facts, list[str]]:
    """What tracing shows of the loss on a batch of these shapes, and the names of its metrics."""
    names = []

    def call() -> Array:
        inputs, targets = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (batch, labels))
        emb = _model(config, state, inputs).emb
        value, aux = _call(config, state, emb, targets)
        names.extend(name for name in aux if name != NEW_PARAMS)
        return value

    return traced_facts(call), names


def loss_values(probes: Probes, state: TrainState, emb: PyTree, labels: PyTree) -> np.ndarray:
    """The loss on synthetic batches, with the shapes and dtypes of `emb` and `labels`.

    The embeddings lie near a plane, in a tight, a medium and a wide cluster, so that some pairs
    fall on either side of any margin.
    """
    random, rows = np.random.RandomState(0), _LOSS_ROWS
    classes = min([rows // 2, *table_sizes(state.loss_params)])

    def clusters(leaf: Any) -> np.ndarray:
        width = int(np.prod(leaf.shape[1:]))
        points = random.randn(rows, 2) @ random.randn(2, width) + 0.3 * random.randn(rows, width)
        spread = random.randn(width) + np.array([0.03, 0.3, 3])[:, None, None] * points
        return (spread / width**0.5).reshape(3, rows, *leaf.shape[1:]).astype(np.float32)

    def targets(leaf: Any) -> np.ndarray:
        if is_class_labels(leaf):
            return np.arange(rows, dtype=np.int32) // 2 % classes
        return (2 * random.rand(rows, *leaf.shape[1:])).astype(leaf.dtype)

    synthetic = jax.tree.map(clusters, emb), jax.tree.map(targets, labels)
    return np.asarray(probes.loss(state, *synthetic))


def _call(config: StepConfig, state: TrainState, emb: PyTree, labels: PyTree) -> tuple[Array, Any]:
    params, step = unpacked(state.loss_params), optimizer_step(state)
    return call_loss(config.loss, params, emb, labels, _key(), None, optimizer_step=step)


def _loss(config: StepConfig, state: TrainState, batches: PyTree, labels: PyTree) -> Array:
    def of_batch(emb: PyTree) -> Array:
        return _call(config, state, emb, labels)[0]

    return shard(config.layout, jax.lax.map(of_batch, batches))


def optimizer_response(probes: Probes, trained: PyTree) -> Float[np.ndarray, "steps 2 leaves"]:
    """The absolute and the signed sum of each leaf's updates, at steps along the schedule."""
    leaves, structure = jax.tree.flatten(trained)
    shapes = tuple(tuple(min(length, 2) for length in leaf.shape) for leaf in leaves)
    with jax.disable_jit(False), jax.numpy_dtype_promotion("standard"):
        return np.asarray(probes.optimizer(structure, shapes), np.float64)


def _optimizer(config: StepConfig, structure: Any, shapes: tuple[tuple[int, ...], ...]) -> Array:
    """Run the optimiser on a few weights, large enough to show decay, and varied gradients."""
    optimizer: Any = optax.with_extra_args_support(config.optimizer)  # pyright: ignore[reportArgumentType]
    counted = (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in shapes)
    weights = structure.unflatten(jnp.asarray(20 + x) for x in counted)

    def at(step: Array) -> Array:
        def update(opt_state: PyTree, index: Array) -> tuple[PyTree, Array]:
            size = 10 ** (1.5 * jnp.cos(index) - 0.5)
            gradient = jax.tree.map(lambda x: size * jnp.sin(x * x + 2 * index), weights)
            updates, opt_state = optimizer.update(
                gradient, _at_step(opt_state, step), weights, value=1 / (1 + index)
            )
            return opt_state, jnp.array([[abs(x).sum(), x.sum()] for x in jax.tree.leaves(updates)])

        indices = jnp.arange(_UPDATES, dtype=jnp.float32)
        return jax.lax.scan(update, optimizer.init(weights), indices)[1].sum(0).T

    return jax.vmap(at)(jnp.asarray(_STEPS))


def _at_step(opt_state: PyTree, step: Array) -> PyTree:
    """The state with its schedules at this step. Other counts, such as Adam's, stay."""

    def is_schedule(node: Any) -> bool:
        return type(node).__name__ in ("ScaleByScheduleState", "WrappedScheduleState")

    def moved(node: Any) -> Any:
        return node._replace(count=step) if is_schedule(node) else node

    return jax.tree.map(moved, opt_state, is_leaf=is_schedule)
