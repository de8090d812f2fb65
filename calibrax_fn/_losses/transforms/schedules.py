"""Hyperparameters that change over the course of training."""

from collections.abc import Callable
from typing import Annotated, Any

import jax.numpy as jnp

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Key, Size, Where
from calibrax_fn._losses.transforms.calling import call_loss
from calibrax_fn._losses.transforms.traits import declares, is_transform, traits_of, unjitted


@typechecked
def scheduled_loss(
    loss: Callable[..., Any], **schedules: Callable[[Any], Any]
) -> Callable[..., Any]:
    """A loss whose hyperparameters follow Optax schedules of the optimiser's step.

    The trainer passes the number of updates so far as `optimizer_step`. It is part of the state, so
    the epoch compiles once and resumes bit for bit. In a loop of your own, pass it yourself. With
    `has_aux=True`, `aux` has the current value of each scheduled hyperparameter.

    Args:
        loss: Any loss.
        **schedules: For each keyword of `loss`, a function of the step. `loss_weight` multiplies
            the loss, and `miner_<name>` reaches the miner of a `mined_loss`.

    >>> loss = cfn.scheduled_loss(cfn.contrastive_loss, margin=optax.linear_schedule(1, 3, 100))
    >>> float(loss(None, jnp.zeros((2, 1)), jnp.array([0, 1]), optimizer_step=50))
    4.0
    """
    loss = unjitted(loss)
    for name in schedules.keys() - {"loss_weight"}:
        if not (declares(loss, name) or is_transform(loss)):
            raise ValueError(f"The loss has no keyword `{name}` to schedule.")

    @typechecked
    def scheduled(
        params: Any,
        emb: Any,
        labels: Any,
        key: Key | None = None,
        *,
        optimizer_step: Size | None = None,
        where: Where = None,
        has_aux: bool = False,
        **hyperparameters: Any,
    ) -> Annotated[Any, traits_of(loss)]:
        if optimizer_step is None:
            raise ValueError(
                "A scheduled loss needs `optimizer_step`. The trainer passes it to a loss that "
                "declares it, so a function of your own around this one must, and pass it on."
            )
        current = {name: schedule(optimizer_step) for name, schedule in schedules.items()}
        chosen = {name: value for name, value in current.items() if name != "loss_weight"}
        chosen["optimizer_step"] = optimizer_step
        value, aux = call_loss(loss, params, emb, labels, key, where, **chosen, **hyperparameters)
        if "loss_weight" in current:
            weight = options.non_negative("loss_weight", current["loss_weight"])
            value = value * jnp.asarray(weight, value.dtype)
        return (value, aux | current) if has_aux else value

    return scheduled
