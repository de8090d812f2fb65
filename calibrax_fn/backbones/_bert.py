"""sentence-transformers' BERT models (Reimers and Gurevych, 2019), such as MiniLM."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from calibrax_fn._geometry.vectors import normalize
from calibrax_fn.backbones._files import ModelFiles, TakeTensor, read_json, read_weights, require
from calibrax_fn.backbones._model import Backbone, fingerprint
from calibrax_fn.backbones._tokenizer_files import TokenizerSpec, read_tokenizer, vocabulary
from calibrax_fn.backbones._tokens import PADDING, attention_mask, make_tokenize
from calibrax_fn.backbones._transformer import EncoderConfig, encoder_layer, layer_norm, take_affine

_LAYER_NAMES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
# Options that sentence-transformers passes to the tokenizer, where they override its files.
_OVERRIDES = (
    "tokenizer_args",
    "processor_kwargs",
    "processing_kwargs",
    "config_args",
    "config_kwargs",
)


def load_bert(files: ModelFiles, config: dict[str, Any], max_length: int | None) -> Backbone:
    """Load the backbone from a sentence-transformers repository."""
    require(files, config, hidden_act=["gelu"], position_embedding_type=["absolute"])
    require(files, config, is_decoder=[False], pad_token_id=[PADDING])
    modules = _checked_modules(files)
    length = _max_length(files, config["max_position_embeddings"], max_length)
    spec = read_tokenizer(files, config, length)
    tokenize = make_tokenize(spec)

    def arrange(take: TakeTensor) -> PyTree:
        def layer(prefix: str) -> PyTree:
            return {
                ours: take_affine(take, f"{prefix}.{theirs}")
                for ours, theirs in _LAYER_NAMES.items()
            }

        return {
            "words": take("embeddings.word_embeddings.weight"),
            "positions": take("embeddings.position_embeddings.weight"),
            "segments": take("embeddings.token_type_embeddings.weight"),
            "norm": take_affine(take, "embeddings.LayerNorm"),
            "layers": [layer(f"encoder.layer.{n}") for n in range(config["num_hidden_layers"])],
        }

    encoder = EncoderConfig(
        config["num_attention_heads"], config["layer_norm_eps"], norm_first=False
    )
    return Backbone(
        weights=read_weights(files, arrange, unused=r"^pooler\.|\.position_ids$"),
        statistics=None,
        forward=eqx.Partial(_forward, encoder=encoder, unit_length="Normalize" in modules),
        preprocess=tokenize,
        takes="texts",
        dim=config["hidden_size"],
        image_size=None,
        max_length=length,
        fingerprint=fingerprint(
            tokenizer=_fingerprinted_settings(spec),
            empty=tokenize([""]).tolist(),
            unit_length="Normalize" in modules,
            heads=encoder.heads,
            epsilon=encoder.epsilon,
        ),
    )


def _fingerprinted_settings(spec: TokenizerSpec) -> dict[str, Any]:
    """The settings that determine a text's token ids, for the backbone's fingerprint.

    The maximum length is left out, and so is anything that depends on which program saved the file.
    """
    normalizer = spec.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer" and normalizer.get("strip_accents") is None:
        normalizer = normalizer | {"strip_accents": normalizer["lowercase"]}
    return {
        "vocabulary": vocabulary(spec),
        "merges": spec["model"].get("merges"),
        "added": [token["content"] for token in spec["added_tokens"]],
        "normalizer": normalizer,
        "pre_tokenizer": spec.get("pre_tokenizer"),
        "truncation": spec["truncation"]["direction"],
    }


def _checked_modules(files: ModelFiles) -> list[str]:
    """The model's modules, which must be the encoder, mean pooling and an optional L2 norm."""
    steps = read_json(files, "modules.json", optional=True)
    modules, pooled = [step["type"].split(".")[-1] for step in steps], ["Transformer", "Pooling"]
    require(files, {"modules.json": modules}, **{"modules.json": [pooled, [*pooled, "Normalize"]]})
    pooling = read_json(files, f"{steps[1]['path']}/config.json")
    modes = {name: [False] for name in pooling if name.startswith("pooling_mode_")}
    modes |= {"pooling_mode_mean_tokens": [True], "pooling_mode": ["mean"]}
    require(files, pooling, **modes)
    prompts = read_json(files, "config_sentence_transformers.json", optional=True)
    require(files, prompts, default_prompt_name=[None], truncate_dim=[None])
    return modules


def _max_length(files: ModelFiles, positions: int, requested: int | None) -> int:
    """The number of tokens that a text is truncated to."""
    if requested is not None and requested > positions:
        raise ValueError(
            f"`max_length` is {requested}, but {files.name} has {positions} positions."
        )
    text = read_json(files, "sentence_bert_config.json", optional=True)
    require(files, text, do_lower_case=[False], transformer_task=["feature-extraction"])
    require(files, text, **{name: [{}, None] for name in _OVERRIDES})
    limit = read_json(files, "tokenizer_config.json", optional=True).get("model_max_length")
    return requested or min(text.get("max_seq_length") or limit or positions, positions)


def _forward(
    net: Backbone, ids: Array, *, encoder: EncoderConfig, unit_length: bool
) -> Float[Array, "batch dim"]:
    weights, limit = net.weights, len(net.weights["positions"])
    if ids.ndim != 2 or ids.shape[1] > limit or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"Token ids must be `(batch, at most {limit})` integers, but got {ids.dtype} of shape "
            f"{ids.shape}. The backbone's `preprocess` makes them."
        )
    mask = jnp.asarray(attention_mask(ids))
    # An id outside the vocabulary gives NaN.
    x = weights["words"].at[ids].get(mode="fill", wrap_negative_indices=False)
    x += (weights["positions"][: ids.shape[1]] + weights["segments"][:1])[None]
    x = layer_norm(x, weights["norm"], encoder.epsilon)
    for layer in weights["layers"]:
        x = encoder_layer(x, layer, mask, encoder)
    emb = x.mean(1, where=mask[..., None])
    return normalize(emb).astype(emb.dtype) if unit_length else emb
