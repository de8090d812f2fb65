"""Pretrained networks for photos and texts, as pure functions. Needs the `backbones` extra."""

from calibrax_fn._contract.extras import needs_extra

with needs_extra("backbones"):
    from calibrax_fn.backbones._extraction import features
    from calibrax_fn.backbones._loading import load
    from calibrax_fn.backbones._model import Backbone, apply, with_head

__all__ = ["Backbone", "apply", "features", "load", "with_head"]
