"""From texts to token ids."""

import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Integer
from tokenizers import Tokenizer

from calibrax_fn._contract.types import AnyArray

PADDING = 0


def make_tokenize(spec: dict[str, Any], max_length: int) -> Callable[[Any], np.ndarray]:
    """`tokenize(texts)` for the content of a `tokenizer.json`, whose own lengths are ignored."""
    truncation = {"max_length": max_length, "strategy": "LongestFirst", "stride": 0}
    return _tokenize_with(json.dumps(spec | {"truncation": truncation, "padding": None}))


# The function is a static part of a backbone: one that is loaded again must not compile again.
@functools.lru_cache(maxsize=8)
def _tokenize_with(spec: str) -> Callable[[Any], np.ndarray]:
    tokenizer: Any = Tokenizer.from_str(spec)
    # From version 1 of tokenizers, only a compiled one encodes.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def tokenize(texts: Iterable[str]) -> Integer[np.ndarray, "texts length"]:
        """A row of token ids for each text, padded with 0 to the length of the longest."""
        rows = [encoding.ids for encoding in tokenizer.encode_batch(checked_texts(texts))]
        ids = np.full((len(rows), max(map(len, rows), default=1)), PADDING, np.int32)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        return ids

    return tokenize


def checked_texts(texts: Any) -> list[str]:
    """The texts as a list. A missing cell of a table, which is `None` or NaN, is named."""
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise TypeError(f"Pass a list of texts, even for one, but got {texts!r:.60}.")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"Text {index} must be a string, but is {text!r:.60}.")
    return texts


def in_text(ids: Integer[AnyArray, "texts length"]) -> Bool[AnyArray, "texts length"]:
    """All but the padding at the end of each row: a text can itself spell the padding token."""
    return (ids != PADDING)[:, ::-1].cumsum(1)[:, ::-1] > 0
