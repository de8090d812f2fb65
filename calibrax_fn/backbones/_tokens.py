"""From texts to token ids."""

import functools
import json
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Integer
from tokenizers import Tokenizer

from calibrax_fn._contract.types import AnyArray
from calibrax_fn.backbones._tokenizer_files import TokenizerSpec, vocabulary
from calibrax_fn.data._columns import as_list

PADDING = 0

# Texts are encoded in chunks, since an `Encoding` takes many times the memory of its ids.
_ENCODED_AT_ONCE = 16_384


def make_tokenize(spec: TokenizerSpec) -> Callable[[Any], np.ndarray]:
    """Build `tokenize(texts)` from the content of a `tokenizer.json`."""
    return _tokenize_with(json.dumps(spec))


# The function is a static field of a backbone, so without the cache a reload would recompile.
@functools.lru_cache(maxsize=8)
def _tokenize_with(spec: str) -> Callable[[Any], np.ndarray]:
    tokenizer: Any = Tokenizer.from_str(spec)
    # From version 1 of tokenizers, a tokenizer must be compiled before it can encode.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    is_unknown = _unknown_test(json.loads(spec), list(tokenizer.encode_batch([""])[0].ids))

    def tokenize(texts: Iterable[str]) -> Integer[np.ndarray, "texts length"]:
        """A row of token ids for each text, padded with 0 to the length of the longest."""
        texts, rows, unknown = checked_texts(texts), [], []
        for start in range(0, len(texts), _ENCODED_AT_ONCE):
            chunk = texts[start : start + _ENCODED_AT_ONCE]
            for text, encoding in zip(chunk, tokenizer.encode_batch(chunk), strict=True):
                row = list(encoding.ids)
                rows.append(np.array(row, np.int32))
                if is_unknown(text, row):
                    unknown.append(text)
        if unknown:
            warnings.warn(
                f"{len(unknown)} of the {len(texts)} texts have no known token, punctuation aside, "
                f"such as {unknown[0]!r:.60}. They embed alike and match each other. Leave them "
                "out, or use a model whose vocabulary has their language.",
                stacklevel=2,
            )
        ids = np.full((len(rows), max(map(len, rows), default=1)), PADDING, np.int32)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        return ids

    return tokenize


def _unknown_test(spec: TokenizerSpec, empty: list[int]) -> Callable[[str, list[int]], bool]:
    """Build a test for texts that lose content to the vocabulary and keep no letter or digit."""
    ids, model = vocabulary(spec), spec["model"]
    unk = model.get("unk_id", ids.get(model.get("unk_token")))
    words = {n for token, n in ids.items() if any(map(str.isalnum, token))} - {unk, *empty}

    def is_unknown(text: str, row: list[int]) -> bool:
        return words.isdisjoint(row) and (unk in row or (row == empty and bool(text.strip())))

    return is_unknown


def checked_texts(texts: Any) -> list[str]:
    """The texts as a list. Raises on any that is not a string, such as a table's `None` or NaN."""
    texts = as_list(texts, "texts")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"Text {index} must be a string, but is {text!r:.60}.")
    return texts


def attention_mask(ids: Integer[AnyArray, "texts length"]) -> Bool[AnyArray, "texts length"]:
    """Mask out only the trailing padding, because a text can itself contain the padding token."""
    return (ids != PADDING)[:, ::-1].cumsum(1)[:, ::-1] > 0
