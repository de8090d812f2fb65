"""The building blocks of a fast loss. The built-in losses are written with them too."""

from calibrax_fn._blocked.blocks import Block, row_count
from calibrax_fn._blocked.positives import Positive
from calibrax_fn._contract.options import angle, finite, fraction, non_negative, positive
from calibrax_fn._contract.types import (
    Distance,
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    Reduction,
    Scalar,
    Similarity,
    Size,
    Where,
)
from calibrax_fn._geometry.distances import cos_of_sum
from calibrax_fn._geometry.reductions import (
    mean_of,
    reduce_terms,
    row_logsumexp,
    row_sum,
    softplus,
    split_logsumexp,
)
from calibrax_fn._losses.custom.class_scores import (
    ClassOptions,
    ClassScores,
    CrossEntropyOptions,
    class_scores,
    per_row,
)
from calibrax_fn._losses.custom.cross_entropy import cross_entropy
from calibrax_fn._losses.custom.decorator import loss
from calibrax_fn._losses.custom.pair_scores import (
    PairOptions,
    PairScores,
    given_scores,
    pair_scores,
)
from calibrax_fn._losses.custom.reducing import (
    Terms,
    TermsAndRatios,
    reduce_positives,
    reduce_rows,
    sum_over_positives,
)
from calibrax_fn._losses.params.containers import Proxies, init_proxies
from calibrax_fn._losses.params.marks import Frozen, state_field

__all__ = [
    "Block",
    "ClassOptions",
    "ClassScores",
    "CrossEntropyOptions",
    "Distance",
    "Embeddings",
    "Frozen",
    "Key",
    "Labels",
    "LossValue",
    "PairMask",
    "PairOptions",
    "PairScores",
    "Positive",
    "Proxies",
    "Reduction",
    "Scalar",
    "Similarity",
    "Size",
    "Terms",
    "TermsAndRatios",
    "Where",
    "angle",
    "class_scores",
    "cos_of_sum",
    "cross_entropy",
    "finite",
    "fraction",
    "given_scores",
    "init_proxies",
    "loss",
    "mean_of",
    "non_negative",
    "pair_scores",
    "per_row",
    "positive",
    "reduce_positives",
    "reduce_rows",
    "reduce_terms",
    "row_count",
    "row_logsumexp",
    "row_sum",
    "softplus",
    "split_logsumexp",
    "state_field",
    "sum_over_positives",
]
