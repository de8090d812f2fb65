"""Warnings for a run that takes its steps but does not learn, or that `embed` would not match."""

import dataclasses
import warnings
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Float, PyTree

from calibrax_fn._contract.facts import attempt
from calibrax_fn._losses.params.marks import trainable_mask
from calibrax_fn._training.checkpoint.identity import PROBE_EXAMPLES
from calibrax_fn._training.checks.probes import ModelOutputs
from calibrax_fn._training.history import History
from calibrax_fn._training.inputs.examples import fetch, fixed_sample, is_class_labels
from calibrax_fn._training.optimizers import nodes_of
from calibrax_fn._training.plan import EpochPlan, FoundEpoch, sample_batches
from calibrax_fn._training.sharding.layout import override_caller_mesh
from calibrax_fn._training.state import TrainState, optimizer_step

# A weight that changes by less has not moved. It is about the spacing of float32 at 0.01.
_NO_MOVE = 1e-9
# Root mean square distances between the embeddings of different classes.
_COLLAPSED, _NEARLY_COLLAPSED = 0.05, 0.15
_STEPS_TO_SPREAD = 100


def make_health_check(found: FoundEpoch, start: TrainState) -> Callable[..., None]:
    """Build `check_health(before, after, history, epochs_left)`, to call after each epoch.

    Each diagnosis below returns a message or `None`, and is warned of at most once.
    """
    trained = jax.tree.leaves(trainable_mask((start.model, start.loss_params)))
    sizes = [leaf.size for leaf in jax.tree.leaves((start.model, start.loss_params))]
    smallest_first = [index for index in np.argsort(sizes).tolist() if trained[index]]
    warned, stalled_since = set(), []
    # Comparing the weights costs about one step, so short epochs are checked only now and then.
    stride = 1 if found.plan is None else 1 + 64 * found.plan.batch_size // found.examples.size

    def check_health(
        before: TrainState | None, after: TrainState, history: History, epochs_left: int
    ) -> None:
        def check(name: str, test: Callable[[], str | None]) -> None:
            if name not in warned and (message := attempt(test)):
                warned.add(name)
                warnings.warn(message, stacklevel=8)

        def stalled() -> str | None:
            if before is None or _moved(before, after, smallest_first):
                return stalled_since.clear()
            stalled_since[:] = stalled_since or [int(optimizer_step(before))]
            return _stalled(after, stalled_since[0], history)

        epoch, last = history[-1]["epoch"], epochs_left == 0
        if stalled_since or epochs_left < 4 or epoch % stride == 0:
            check("stalled", stalled)
        if last:
            check("stalled", lambda: _always_zero(history))
        plan = found.plan
        if plan is None or not (last or (epoch >= 16 and epoch.bit_count() == 1)):
            return
        with override_caller_mesh(plan.config.layout, after):
            check("collapsed", lambda: _collapsed(plan, found, start, after, history[-1]["loss"]))
            if last:
                check("rescaled", lambda: _rescaled(plan, found, after))
                check("statistics", lambda: _stale_statistics(plan, found, start, after))

    return check_health


def _moved(before: TrainState, after: TrainState, leaves: list[int]) -> bool:
    """Whether a weight has changed. In a healthy run the first, smallest leaf already has."""
    old, new = (jax.tree.leaves((s.model, s.loss_params, s.remainders)) for s in (before, after))
    remainders = range(len(old) - len(jax.tree.leaves(before.remainders)), len(old))
    for index in [*leaves, *remainders]:
        a, b = (np.asarray(x[index].addressable_data(0), np.float64) for x in (old, new))
        if a.shape != b.shape or np.abs(a - b).max(initial=0) > _NO_MOVE:
            return True
    return False


def _stalled(state: TrainState, since: int, history: History) -> str | None:
    """Whether it is a fault that no weight has moved since optimiser step `since`."""
    # A warm-up starts at 0 and a decay ends there. And at a loss of 0 there is nothing to learn.
    updates = int(optimizer_step(state)) - since
    if updates < max(2, int(optimizer_step(state)) // 100) or history[-1]["loss"] == 0:
        return None
    if nodes_of(state.opt_state, optax.contrib.ReduceLROnPlateauState):
        cause = (
            "`reduce_on_plateau` is given each batch's loss, so it cuts the learning rate at every "
            "run of noisy batches: set its `accumulation_size` to an epoch's batches."
        )
    else:
        cause = (
            "The learning rate may be 0, as it is past the end of a schedule, or everything may be "
            "frozen. `cfn.restart(state, optimizer)` starts a new schedule from these weights."
        )
    epoch = history[-1]["epoch"]
    return f"No weight has moved in the {updates} updates up to the end of epoch {epoch}. {cause}"


def _always_zero(history: History) -> str | None:
    if history[0]["epoch"] > 1 or any(epoch["loss"] for epoch in history):
        return None
    return (
        "The loss has been exactly 0 from the first step, so nothing was learned. The batches may "
        "have no positives or no negatives, or the margin or the miner may select no terms."
    )


def _flattened(emb: PyTree) -> Float[np.ndarray, "rows dim"]:
    return np.hstack([np.asarray(x, np.float64).reshape(len(x), -1) for x in jax.tree.leaves(emb)])


def _spread(points: Float[np.ndarray, "rows dim"]) -> float:
    """The root mean square of the distances between rows."""
    return float(np.sqrt(2 * points.var(0, ddof=1).sum()))


def _collapsed(
    plan: EpochPlan, found: FoundEpoch, start: TrainState, state: TrainState, loss: float
) -> str | None:
    """Whether examples of different classes lie together, and no further apart than at first."""
    inputs, labels, size = found.examples
    rows = fixed_sample(size, PROBE_EXAMPLES)
    if is_class_labels(labels):
        rows = fixed_sample(size, min(size, 1024))
        firsts = np.sort(np.unique(np.asarray(labels)[rows], return_index=True)[1])
        rows = rows[firsts[:PROBE_EXAMPLES]]
    if len(rows) < 2:
        return None
    batch = jax.device_get(fetch(inputs, np.resize(rows, PROBE_EXAMPLES)))

    def spread(state: TrainState) -> float:
        points = _flattened(plan.probes.model(state, batch).emb)[: len(rows)]
        lengths = np.linalg.norm(points, axis=1, keepdims=True)
        return _spread(points if found.keeps_lengths else points / np.maximum(lengths, 1e-30))

    now = spread(state)
    if now >= _NEARLY_COLLAPSED:
        return None
    first = spread(start)
    # A deep network starts out near a point, and may draw closer to it before it spreads out.
    early = first < _NEARLY_COLLAPSED and int(optimizer_step(state)) < _STEPS_TO_SPREAD
    if early and now > first / 8:
        return None
    shrunk = now <= first / 3 or now <= min(first, _COLLAPSED)
    # With a small margin, close embeddings can be healthy. The loss is then far below the spread.
    if not shrunk or (abs(loss) < now / 4 and now > first / 30):
        return None
    return (
        f"The embeddings have collapsed to a point: after epoch {int(state.epoch)}, examples of "
        f"different classes are only {now:.2g} apart. "
        "The usual cause is mining only the hardest negatives from the start: try semihard or all "
        "triplets, or `supcon_loss`. Others are a loss with no negatives, and a high learning rate."
    )


def _rescaled(plan: EpochPlan, found: FoundEpoch, state: TrainState) -> str | None:
    """Whether `augment` normalises the inputs, which `embed` would then get on another scale."""
    if plan.config.augment is None:
        return None
    batch = jax.device_get(
        fetch(found.examples.inputs, fixed_sample(found.examples.size, PROBE_EXAMPLES))
    )
    augmented = plan.probes.model(state, batch).batch
    before, after = (np.sqrt(np.square(_flattened(x)).mean()) for x in (batch, augmented))
    if not before or 1 / 16 < after / before < 16:
        return None
    # A model may scale integers itself and leave floats alone, as `normalize_images` does.
    as_given, as_floats = (
        _flattened(plan.probes.model(state, x, augment=False).emb)
        for x in (batch, jax.tree.map(lambda x: x.astype(np.float32), batch))
    )
    if not np.linalg.norm(as_given - as_floats) <= 0.01 * np.linalg.norm(as_given):
        return None
    return (
        f"`augment` takes the inputs from a size of about {before:.3g} to {after:.3g}. `embed` "
        "does not run it, and would give the model inputs on a scale that it has not seen. "
        "Normalise as the model's first step, for example with `data.normalize_images`."
    )


def _stale_statistics(
    plan: EpochPlan, found: FoundEpoch, start: TrainState, state: TrainState
) -> str | None:
    """Whether inference differs from training by more than dropout and batch noise explain."""
    old, new = (eqx.filter(s.model_state, eqx.is_inexact_array) for s in (start, state))
    if all(map(np.array_equal, jax.tree.leaves(old), jax.tree.leaves(new))):
        return None
    indices = np.asarray(sample_batches(plan, state.key, found.examples).indices)
    shared = np.arange(plan.batch_size) % 4 == 0

    def run(state: TrainState, number: int, *, inference: bool = False) -> ModelOutputs:
        """On every fourth row of the first batch, among the rows of batch `number`."""
        rows = np.where(shared, indices[0], indices[number % len(indices)])
        batch = jax.device_get(fetch(found.examples.inputs, rows))
        return plan.probes.model(state, batch, number, inference=inference)

    in_inference, in_training, advanced = _flattened(run(state, 0, inference=True).emb), [], state
    for number in range(4):
        outputs = run(advanced, number)
        in_training.append(_flattened(outputs.emb))
        # Flax NNX draws dropout from a counter in the model's state, which has to advance.
        leaves = zip(*map(jax.tree.leaves, (state.model_state, outputs.model_state)), strict=True)
        model_state = jax.tree.structure(state.model_state).unflatten(
            before if eqx.is_inexact_array(before) else after for before, after in leaves
        )
        advanced = dataclasses.replace(state, model_state=model_state)
    passes, spread = np.stack(in_training)[:, shared], _spread(in_training[0])
    gap = np.square(in_inference[shared] - passes.mean(0)).sum(1).mean()
    if gap <= max(3 * passes.var(0, ddof=1).sum(1).mean(), (spread / 4) ** 2):
        return None
    return (
        "The model's running statistics lag behind its weights, so `embed` gives other embeddings "
        f"than training saw, by {gap**0.5 / spread:.0%} of their spread. BatchNorm's `momentum` is "
        f"too high for a run of {int(state.step)} steps: the usual default, 0.99, averages over "
        "the last 100. Pass `momentum=0.9`, or decay the learning rate."
    )
