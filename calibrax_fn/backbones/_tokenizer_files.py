"""Reconstructing the tokenizer that sentence-transformers would build from a model's files.

That is not always the one in `tokenizer.json`. For a tokenizer class that it knows, transformers
takes little more than the vocabulary from that file. The other settings come from
`tokenizer_config.json` and the class's defaults.
"""

from typing import Any, TypeAlias

from calibrax_fn.backbones._files import ModelFiles, read_json, require

# The content of a `tokenizer.json`.
TokenizerSpec: TypeAlias = dict[str, Any]

_BERT = ["BertTokenizer", "BertTokenizerFast"]
_AS_SAVED = ["PreTrainedTokenizerFast", "TokenizersBackend"]
_XLM_ROBERTA = ["XLMRobertaTokenizer", "XLMRobertaTokenizerFast"]
_ROLES = ("pad", "unk", "cls", "sep", "mask")
_FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def read_tokenizer(
    files: ModelFiles, model_config: dict[str, Any], max_length: int
) -> TokenizerSpec:
    """The spec of a tokenizer that truncates to `max_length` tokens and does not pad."""
    spec = read_json(files, "tokenizer.json")
    config = read_json(files, "tokenizer_config.json", optional=True)
    kind = config.get("tokenizer_class") or model_config.get("tokenizer_class") or _BERT[0]

    def side(step: str) -> str:
        saved = (spec.get(step) or {}).get("direction", "right")
        return config.get(f"{step}_side", saved).lower()

    # Left padding would shift BERT's positions, and make an embedding depend on its batch.
    settings = config | {"tokenizer_class": kind, "padding_side": side("padding")}
    require(
        files, settings, tokenizer_class=_BERT + _XLM_ROBERTA + _AS_SAVED, padding_side=["right"]
    )
    require(files, config, truncation_side=["left", "right"], split_special_tokens=[False, None])
    if "attention_mask" not in config.get("model_input_names", ["attention_mask"]):
        require(files, config, model_input_names=[["input_ids", "attention_mask"]])
    if "added_tokens_decoder" not in config:
        config |= read_json(files, "special_tokens_map.json", optional=True)
    if kind in _BERT:
        spec |= _as_bert(files, spec, config)
        config = {f"{role}_token": f"[{role.upper()}]" for role in _ROLES} | config
    elif kind in _XLM_ROBERTA:
        require(files, config, add_prefix_space=[True])
        spec |= _as_xlm_roberta(spec)
    if not spec.get("post_processor"):
        raise ValueError(f"{files.name} is not supported: its tokenizer has no `post_processor`.")
    truncation = {"max_length": max_length, "strategy": "LongestFirst", "stride": 0}
    return spec | {
        "added_tokens": _added_tokens(files, spec, config),
        "truncation": truncation | {"direction": side("truncation").title()},
        "padding": None,
    }


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _as_bert(files: ModelFiles, spec: TokenizerSpec, config: dict[str, Any]) -> TokenizerSpec:
    require(files, {"model": spec["model"].get("type", "WordPiece")}, model=["WordPiece"])
    ids = spec["model"]["vocab"]
    unk, cls, sep = (_content(config.get(f"{r}_token", f"[{r.upper()}]")) for r in _ROLES[1:4])
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": unk,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": {
            "type": "BertProcessing",
            "cls": [cls, ids[cls]],
            "sep": [sep, ids[sep]],
        },
    }


def _as_xlm_roberta(spec: TokenizerSpec) -> TokenizerSpec:
    saved = spec.get("normalizer") or {}
    steps = (
        step for step in saved.get("normalizers", [saved]) if step.get("type") == "Precompiled"
    )
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return {
        "normalizer": next(steps, None),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
    }


def vocabulary(spec: TokenizerSpec) -> dict[str, int]:
    """The id of each token. A Unigram model lists its tokens in order, with their scores."""
    saved = spec["model"]["vocab"]
    ids = saved if isinstance(saved, dict) else {token: n for n, (token, _) in enumerate(saved)}
    return ids | {token["content"]: token["id"] for token in spec.get("added_tokens", [])}


def _added_tokens(
    files: ModelFiles, spec: TokenizerSpec, config: dict[str, Any]
) -> list[dict[str, Any]]:
    """The tokens that are matched whole before a text is split, merged from all the files."""
    ids = vocabulary(spec)
    added = {token["content"]: token for token in spec.get("added_tokens", [])}
    listed = {
        token["content"]: _FLAGS | {"special": False, "id": int(number)} | token
        for number, token in config.get("added_tokens_decoder", {}).items()
    }
    older = {} if listed else read_json(files, "added_tokens.json", optional=True)
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = [config.get(f"{role}_token") for role in (*_ROLES, "bos", "eos")]
    named += extra.values() if isinstance(extra, dict) else extra
    special = {
        word: _FLAGS | {"special": True, "id": ids[word], "content": word}
        for word in map(_content, filter(None, named))
        if word in ids
    }
    differing = [word for word, token in listed.items() if ids.get(word) != token["id"]]
    differing += [word for word in older if word not in added and word not in special]
    differing += [word for word in added if listed and word not in listed and word not in special]
    if differing:
        raise ValueError(
            f"{files.name} is not supported: its tokenizer's files disagree on the added token "
            f"{differing[0]!r}. Load it with sentence-transformers, and save it again."
        )
    return sorted((special | added | listed).values(), key=lambda token: token["id"])
