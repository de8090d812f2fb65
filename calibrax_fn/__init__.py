"""Deep metric learning for JAX, as pure functions over pytrees."""

from calibrax_fn import custom as custom
from calibrax_fn._contract.types import (
    Distance,
    Embeddings,
    Key,
    Labels,
    Loss,
    LossValue,
    PairMask,
    Reduction,
    Scalar,
    Similarity,
    Size,
    Where,
)
from calibrax_fn._decisions.gallery import (
    Calibration,
    Gallery,
    build_gallery,
    enrol,
    with_threshold,
)
from calibrax_fn._decisions.gallery_file import load_gallery, save_gallery
from calibrax_fn._decisions.open_set import calibrate, choose_threshold, open_set_metrics
from calibrax_fn._decisions.prediction import Prediction, confused_pairs, predict
from calibrax_fn._evaluation.retrieval import per_query_metrics, retrieval_metrics
from calibrax_fn._evaluation.search import top_k
from calibrax_fn._evaluation.summaries import bootstrap_intervals, per_class_metrics
from calibrax_fn._evaluation.verification import global_metrics
from calibrax_fn._geometry.distances import cosine_similarity, pairwise_distances
from calibrax_fn._geometry.masks import pair_masks
from calibrax_fn._geometry.reductions import reduce_terms
from calibrax_fn._geometry.vectors import normalize
from calibrax_fn._losses import exporting as _exporting  # noqa: F401
from calibrax_fn._losses._kernels.class_matrices import class_logits
from calibrax_fn._losses.classes.adaface import AdaFaceParams, adaface_loss, init_adaface
from calibrax_fn._losses.classes.arcface import arcface_loss, subcenter_arcface_loss
from calibrax_fn._losses.classes.center import Centers, center_loss, init_centers
from calibrax_fn._losses.classes.cosface import cosface_loss
from calibrax_fn._losses.classes.proxy_anchor import proxy_anchor_loss
from calibrax_fn._losses.classes.proxy_nca import proxy_nca_loss
from calibrax_fn._losses.classes.soft_triple import soft_triple_loss
from calibrax_fn._losses.classes.softmax import normalized_softmax_loss, softmax_loss
from calibrax_fn._losses.classes.sphereface import sphereface_loss
from calibrax_fn._losses.pairs.angular import angular_loss
from calibrax_fn._losses.pairs.circle import circle_from_similarity, circle_loss
from calibrax_fn._losses.pairs.contrastive import contrastive_from_similarity, contrastive_loss
from calibrax_fn._losses.pairs.decoupled_contrastive import (
    decoupled_contrastive_from_similarity,
    decoupled_contrastive_loss,
)
from calibrax_fn._losses.pairs.dynamic_soft_margin import (
    dynamic_soft_margin_from_similarity,
    dynamic_soft_margin_loss,
)
from calibrax_fn._losses.pairs.fast_ap import fast_ap_from_similarity, fast_ap_loss
from calibrax_fn._losses.pairs.gsap import gsap_from_similarity, gsap_loss
from calibrax_fn._losses.pairs.histogram import histogram_from_similarity, histogram_loss
from calibrax_fn._losses.pairs.lifted_structure import (
    generalized_lifted_structure_from_similarity,
    generalized_lifted_structure_loss,
    lifted_structure_from_similarity,
    lifted_structure_loss,
)
from calibrax_fn._losses.pairs.margin import margin_from_similarity, margin_loss
from calibrax_fn._losses.pairs.multi_similarity import (
    multi_similarity_from_similarity,
    multi_similarity_loss,
)
from calibrax_fn._losses.pairs.n_pairs import n_pairs_from_similarity, n_pairs_loss
from calibrax_fn._losses.pairs.nca import nca_from_similarity, nca_loss
from calibrax_fn._losses.pairs.ntxent import ntxent_from_similarity, ntxent_loss
from calibrax_fn._losses.pairs.pnp import pnp_from_similarity, pnp_loss
from calibrax_fn._losses.pairs.ranked_list import ranked_list_from_similarity, ranked_list_loss
from calibrax_fn._losses.pairs.siglip import siglip_from_similarity, siglip_loss
from calibrax_fn._losses.pairs.smooth_ap import smooth_ap_from_similarity, smooth_ap_loss
from calibrax_fn._losses.pairs.supcon import supcon_from_similarity, supcon_loss
from calibrax_fn._losses.pairs.threshold_consistent_margin import (
    threshold_consistent_margin_from_similarity,
    threshold_consistent_margin_loss,
)
from calibrax_fn._losses.pairs.triplet import (
    triplet_from_similarity,
    triplet_loss,
    triplet_margin_from_similarity,
    triplet_margin_loss,
)
from calibrax_fn._losses.pairs.tuplet_margin import (
    tuplet_margin_from_similarity,
    tuplet_margin_loss,
)
from calibrax_fn._losses.pairs.vicreg import vicreg_loss
from calibrax_fn._losses.params.containers import (
    Boundary,
    LinearHead,
    LogitScale,
    Proxies,
    RunningHistogram,
    init_boundary,
    init_linear_head,
    init_logit_scale,
    init_proxies,
    init_running_histogram,
    init_subcenters,
)
from calibrax_fn._losses.params.marks import (
    Frozen,
    LossState,
    as_state,
    freeze,
    trainable_mask,
    unfreeze,
)
from calibrax_fn._losses.params.mislabelled import dominant_centers, find_mislabelled
from calibrax_fn._losses.transforms.combined import Combined, combined_loss, init_combined
from calibrax_fn._losses.transforms.matryoshka import matryoshka_loss
from calibrax_fn._losses.transforms.memory_bank import (
    MemoryBank,
    init_memory_bank,
    memory_bank_loss,
)
from calibrax_fn._losses.transforms.mining import mined_loss
from calibrax_fn._losses.transforms.schedules import scheduled_loss
from calibrax_fn._losses.transforms.views import learned_temperature, two_tower_loss, two_view_loss
from calibrax_fn._miners.mined import MinedIndices, MinedPairs
from calibrax_fn._miners.pairs import mine_multi_similarity, mine_pair_margin
from calibrax_fn._miners.sampled import mine_distance_weighted, mine_random_triplets
from calibrax_fn._miners.triplets import (
    mine_batch_hard,
    mine_easy_positive,
    mine_hard_negatives,
    mine_semihard,
)
from calibrax_fn._samplers.balanced import class_balanced
from calibrax_fn._samplers.batches import Batches, Sampler, shuffled
from calibrax_fn._training.checkpoint.folders import CheckpointError
from calibrax_fn._training.checkpoint.run_folder import best_checkpoint, latest_checkpoint
from calibrax_fn._training.checkpoint.saving import load_checkpoint, load_model, save_checkpoint
from calibrax_fn._training.embedding import embed
from calibrax_fn._training.epoch import make_train_epoch
from calibrax_fn._training.fit import fit
from calibrax_fn._training.inputs.streams import Stream, stream
from calibrax_fn._training.state import (
    TrainState,
    get_model,
    get_model_state,
    init_train_state,
    restart,
)
from calibrax_fn._training.step import make_train_step
from calibrax_fn._training.validation import validation_callback
from calibrax_fn._version import __version__ as __version__

__all__ = [
    "AdaFaceParams",
    "Batches",
    "Boundary",
    "Calibration",
    "Centers",
    "CheckpointError",
    "Combined",
    "Distance",
    "Embeddings",
    "Frozen",
    "Gallery",
    "Key",
    "Labels",
    "LinearHead",
    "LogitScale",
    "Loss",
    "LossState",
    "LossValue",
    "MemoryBank",
    "MinedIndices",
    "MinedPairs",
    "PairMask",
    "Prediction",
    "Proxies",
    "Reduction",
    "RunningHistogram",
    "Sampler",
    "Scalar",
    "Similarity",
    "Size",
    "Stream",
    "TrainState",
    "Where",
    "adaface_loss",
    "angular_loss",
    "arcface_loss",
    "as_state",
    "best_checkpoint",
    "bootstrap_intervals",
    "build_gallery",
    "calibrate",
    "center_loss",
    "choose_threshold",
    "circle_from_similarity",
    "circle_loss",
    "class_balanced",
    "class_logits",
    "combined_loss",
    "confused_pairs",
    "contrastive_from_similarity",
    "contrastive_loss",
    "cosface_loss",
    "cosine_similarity",
    "decoupled_contrastive_from_similarity",
    "decoupled_contrastive_loss",
    "dominant_centers",
    "dynamic_soft_margin_from_similarity",
    "dynamic_soft_margin_loss",
    "embed",
    "enrol",
    "fast_ap_from_similarity",
    "fast_ap_loss",
    "find_mislabelled",
    "fit",
    "freeze",
    "generalized_lifted_structure_from_similarity",
    "generalized_lifted_structure_loss",
    "get_model",
    "get_model_state",
    "global_metrics",
    "gsap_from_similarity",
    "gsap_loss",
    "histogram_from_similarity",
    "histogram_loss",
    "init_adaface",
    "init_boundary",
    "init_centers",
    "init_combined",
    "init_linear_head",
    "init_logit_scale",
    "init_memory_bank",
    "init_proxies",
    "init_running_histogram",
    "init_subcenters",
    "init_train_state",
    "latest_checkpoint",
    "learned_temperature",
    "lifted_structure_from_similarity",
    "lifted_structure_loss",
    "load_checkpoint",
    "load_gallery",
    "load_model",
    "make_train_epoch",
    "make_train_step",
    "margin_from_similarity",
    "margin_loss",
    "matryoshka_loss",
    "memory_bank_loss",
    "mine_batch_hard",
    "mine_distance_weighted",
    "mine_easy_positive",
    "mine_hard_negatives",
    "mine_multi_similarity",
    "mine_pair_margin",
    "mine_random_triplets",
    "mine_semihard",
    "mined_loss",
    "multi_similarity_from_similarity",
    "multi_similarity_loss",
    "n_pairs_from_similarity",
    "n_pairs_loss",
    "nca_from_similarity",
    "nca_loss",
    "normalize",
    "normalized_softmax_loss",
    "ntxent_from_similarity",
    "ntxent_loss",
    "open_set_metrics",
    "pair_masks",
    "pairwise_distances",
    "per_class_metrics",
    "per_query_metrics",
    "pnp_from_similarity",
    "pnp_loss",
    "predict",
    "proxy_anchor_loss",
    "proxy_nca_loss",
    "ranked_list_from_similarity",
    "ranked_list_loss",
    "reduce_terms",
    "restart",
    "retrieval_metrics",
    "save_checkpoint",
    "save_gallery",
    "scheduled_loss",
    "shuffled",
    "siglip_from_similarity",
    "siglip_loss",
    "smooth_ap_from_similarity",
    "smooth_ap_loss",
    "soft_triple_loss",
    "softmax_loss",
    "sphereface_loss",
    "stream",
    "subcenter_arcface_loss",
    "supcon_from_similarity",
    "supcon_loss",
    "threshold_consistent_margin_from_similarity",
    "threshold_consistent_margin_loss",
    "top_k",
    "trainable_mask",
    "triplet_from_similarity",
    "triplet_loss",
    "triplet_margin_from_similarity",
    "triplet_margin_loss",
    "tuplet_margin_from_similarity",
    "tuplet_margin_loss",
    "two_tower_loss",
    "two_view_loss",
    "unfreeze",
    "validation_callback",
    "vicreg_loss",
    "with_threshold",
]
