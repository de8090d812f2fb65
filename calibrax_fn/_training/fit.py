"""`fit`: checking a run, opening its folder, and handing it to the loop over epochs."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection
from typing import Any

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn._training.checkpoint import identity, run_folder
from calibrax_fn._training.checkpoint.run_folder import Resumed
from calibrax_fn._training.checkpoint.saving import Progress
from calibrax_fn._training.checks.preflight import preflight
from calibrax_fn._training.history import History
from calibrax_fn._training.inputs.examples import as_examples
from calibrax_fn._training.loop import Callback, Run, remaining_epochs, run_epochs
from calibrax_fn._training.monitoring import make_monitor
from calibrax_fn._training.optimizers import Optimizer, with_hyperparams_of
from calibrax_fn._training.plan import find_plan
from calibrax_fn._training.sharding.hosts import is_leader
from calibrax_fn._training.state import TrainState, restart


@typechecked
def fit(
    train_epoch: Callable[..., Any],
    state: TrainState,
    inputs: Any,
    labels: Any,
    epochs: Size = 30,
    *,
    checkpoint_dir: str | os.PathLike | None = None,
    epoch_callback: Callback | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    patience: Size | None = None,
    keep_last: Size | None = 2,
    checkpoint_every: Size = 1,
    checkpoint_batches: Size | None = None,
    allow_changes: Collection[str] = (),
    progress: bool = True,
) -> tuple[TrainState, History]:
    """Train until `state.epoch == epochs`. Returns the last state, and a dict for each epoch.

    The data, the options and the folder are checked before the first step. During training it
    warns of collapsed embeddings, weights that do not move and other signs that nothing is learned.

    Args:
        train_epoch: From `make_train_epoch`: as it is, jitted, or inside a function of your own.
        state: Where to start, unless `checkpoint_dir` holds a later state of the same run.
        inputs: Arrays, columns or a data frame with one example per row; or a `stream`.
        labels: Arrays or columns with one example per row, or `None`.
        epochs: The total, those already done included. `restart` sets a state back to epoch 0.
        checkpoint_dir: Where to save. Run again, `fit` resumes from the newest intact checkpoint.
            A folder that holds another run, or is in use, is refused.
        epoch_callback: Gets the state and the epoch's metrics, and returns `None` or more metrics.
            `"stop": True` ends the run, also when it is resumed. If it raises, the epoch is
            saved first.
        monitor: A metric. Epochs that improve on it are marked `"best"`, and the best is kept.
        mode: `"max"` or `"min"`. The library's own metrics need none.
        patience: For early stopping: the number of epochs in which `monitor` does not improve.
        keep_last: How many recent checkpoints stay beside the best. `None` keeps all.
        checkpoint_every: Epochs between checkpoints. The best and the last are always saved.
        checkpoint_batches: Also save within an epoch, about every so many batches.
        allow_changes: What may differ from the run in `checkpoint_dir`, such as `["optimizer"]`.
        progress: Whether to show a bar.

    >>> optimizer, key = optax.sgd(0.1), jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(10, 2, key=key), None, optimizer, key=key)
    >>> train_epoch = cfn.make_train_epoch(cfn.supcon_loss, optimizer, batch_size=5)
    >>> state, history = cfn.fit(train_epoch, state, jnp.eye(10), jnp.arange(10) % 2, epochs=3)
    >>> [entry["epoch"] for entry in history]
    [1, 2, 3]
    """
    total = options.at_least(0)("epochs", epochs)
    epoch_interval = options.size("checkpoint_every", checkpoint_every)
    batch_interval = options.size("checkpoint_batches", checkpoint_batches)
    kept, wait = options.size("keep_last", keep_last), options.size("patience", patience)
    options.one_of("max", "min", None)("mode", mode)
    named = [allow_changes] if isinstance(allow_changes, str) else allow_changes
    allowed = [options.one_of(*identity.CHANGES)("allow_changes", name) for name in named]
    if state.epoch.ndim:
        raise ValueError("`fit` takes one state. For many, call `jax.vmap(train_epoch)` in a loop.")

    given = as_examples(inputs, labels)
    state, examples, found, logged = preflight(train_epoch, state, given)
    if batch_interval is not None and (not found.is_unwrapped or checkpoint_dir is None):
        raise ValueError(
            "`checkpoint_batches` needs `checkpoint_dir`, and the very function that "
            "`make_train_epoch` returned, with no wrapper around it but `jit`."
        )
    rule = make_monitor(monitor, mode, wait, logged, epoch_callback, state.loss_params)
    describe = functools.partial(
        identity.describe_run, examples=given, state=state, epochs=total, monitor=rule
    )

    with contextlib.ExitStack() as stack:
        folder, resumed = None, Resumed(state, Progress([], {}), [])
        if checkpoint_dir is not None:
            path = stack.enter_context(run_folder.locked_folder(checkpoint_dir))
            folder = run_folder.RunFolder(path, kept, describe(found))
            resumed = run_folder.resume(
                folder, state, allowed, lambda: describe(find_plan(train_epoch, state, given))
            )
        _check_epochs_remain(resumed, total)
        start = resumed.state
        if "optimizer" in resumed.changes and found.plan is not None:
            start = _with_new_hyperparams(start, found.plan.config.optimizer)
        run = Run(
            train_epoch=train_epoch,
            found=found,
            examples=examples,
            initial_state=state,
            epochs=total,
            callback=epoch_callback,
            monitor=rule,
            folder=folder,
            checkpoint_every=epoch_interval,
            checkpoint_batches=batch_interval,
            show_progress=progress and is_leader(),
        )
        return run_epochs(run, start, resumed.progress)


def _check_epochs_remain(resumed: Resumed, total: int) -> None:
    """Refuse a call that would train nothing, unless its folder holds this very run, finished."""
    (epoch, position), (history, log, _) = (
        identity.epoch_and_position(resumed.state),
        resumed.progress,
    )
    restarting = "For a new run from these weights, pass the state `cfn.restart(state, optimizer)`"
    if (epoch, position) > (total, 0) or (epoch == total > 0 and not (history or log)):
        raise ValueError(
            f"`epochs` is {total}, but the run is already at epoch {epoch}, and `epochs` counts "
            f"those too. For {total} more, pass `epochs={epoch + total}`. {restarting}."
        )
    if resumed.changes and not remaining_epochs(resumed.state, resumed.progress, total):
        stopped = bool(history) and history[-1].get("stop")
        raise ValueError(
            f"The run in `checkpoint_dir` {'stopped' if stopped else 'finished'} at epoch {epoch}, "
            f"so nothing would be trained with the change of {resumed.changes}. "
            f"{'' if stopped else 'To continue it, raise `epochs`. '}{restarting} and a new folder."
        )


def _with_new_hyperparams(state: TrainState, optimizer: Optimizer) -> TrainState:
    opt_state = with_hyperparams_of(restart(state, optimizer).opt_state, state.opt_state)
    return dataclasses.replace(state, opt_state=opt_state)
