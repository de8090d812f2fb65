"""Embedding raw photos and texts, with few compilations and little padding."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from calibrax_fn._backend.threads import in_threads
from calibrax_fn._contract import options
from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn._training.inputs.streams import Stream, load, stream
from calibrax_fn._training.state import TrainState, get_model, get_model_state
from calibrax_fn.backbones._model import Backbone, apply, split_model
from calibrax_fn.backbones._tokens import PADDING, attention_mask
from calibrax_fn.data import Photos, photo_stream
from calibrax_fn.data._columns import as_list
from calibrax_fn.data._decoding import decode, warn_once
from calibrax_fn.data._levels import PixelRange, check_pixel_range
from calibrax_fn.data._pixels import in_unit_range

# `batch_size` counts photos. A batch of texts holds this many tokens for each.
_TOKENS_PER_PHOTO = 64
_SORTED_AT_ONCE = 16_384


class _Batch(NamedTuple):
    """The indices of a batch's inputs, a function that reads them, and its padded size."""

    rows: Integer[np.ndarray, "rows"]
    read: Callable[[], np.ndarray]
    size: int


@typechecked
def features(
    model: Any,
    inputs: Any,
    *,
    model_state: Any = None,
    pixel_range: PixelRange | None = None,
    batch_size: Size = 8,
    progress: bool = True,
) -> Float[Array, "inputs dim"]:
    """Preprocess photos or texts, and embed them with a backbone.

    Args:
        model: A backbone, alone or with a head, or the `TrainState` of such a model.
        inputs: For a text model, the texts. For an image model, `data.Photos`, paths, Pillow images
            or a stream of pixels. A data frame's column is read in row order.
        model_state: The head's state, such as its BatchNorm statistics. By default, that of the
            `TrainState`.
        pixel_range: For files with more than 8 bits per channel, as in `data.open_photo`.
        batch_size: The number of photos that each core embeds at a time. A batch of texts holds `64
            * batch_size` tokens. The default fits a CPU's cache; raise it on an accelerator.
        progress: Whether to show a progress bar during a long computation.

    Returns:
        One embedding for each input, in the order of `inputs`.

    >>> backbone = backbones.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> emb = backbones.features(backbone, ["My card is lost", "I can't find my card", "Play jazz"])
    >>> cfn.top_k(emb[:1], emb[1:], k=1)[1].item()
    0
    """
    run = apply
    if isinstance(model, TrainState):
        model_state = get_model_state(model) if model_state is None else model_state
        run, model = model.apply, get_model(model)
    backbone, size = split_model(model)[0], options.size("batch_size", batch_size)
    if pixel_range is not None and (backbone.takes == "texts" or isinstance(inputs, Stream)):
        raise ValueError("`pixel_range` is for files of photos. Give a stream's to `photo_stream`.")
    if backbone.takes == "texts":
        ids = backbone.preprocess(inputs)
        count, batches = len(ids), _text_batches(backbone, ids, size * _TOKENS_PER_PHOTO)
    else:
        pixels = _as_stream(backbone, inputs, check_pixel_range(pixel_range))
        count, batches = pixels.size, _photo_batches(pixels, size)
    if count == 0:
        raise ValueError(f"`inputs` holds no {backbone.takes}.")

    def work(batch: _Batch) -> tuple[np.ndarray, np.ndarray]:
        padded_rows = np.minimum(np.arange(batch.size), len(batch.rows) - 1)
        emb = _embed(run, model, model_state, batch.read()[padded_rows])
        return batch.rows, np.asarray(emb)[: len(batch.rows)]

    done = []
    with progress_bar(count, f" {backbone.takes}", progress) as bar:
        for rows, emb in in_threads(work, batches):
            done.append((rows, emb))
            bar.update(len(rows))
    rows, emb = map(np.concatenate, zip(*done, strict=True))
    return jnp.asarray(emb[rows.argsort()])


@eqx.filter_jit
def _embed(run: Callable[..., Any], model: Any, model_state: Any, batch: np.ndarray) -> Array:
    return run(model, model_state, batch, jax.random.key(0), inference=True)[0]


def _as_stream(backbone: Backbone, photos: Any, pixel_range: PixelRange | None) -> Stream:
    if isinstance(photos, Stream):
        return photos
    if isinstance(photos, Photos):
        return photo_stream(photos, transform=backbone.preprocess, pixel_range=pixel_range)
    warn = warn_once()

    def pixels(photo: Any) -> np.ndarray:
        is_path = isinstance(photo, str | os.PathLike)
        return backbone.preprocess(
            decode(photo, None, None, pixel_range, warn) if is_path else photo
        )

    return stream(as_list(photos, "photos"), transform=pixels)


def _read_pixels(pixels: Stream, rows: Integer[np.ndarray, "rows"]) -> np.ndarray:
    """Read a batch and check its scale here, since compiled code could only return NaN."""
    batch = load(pixels, rows)
    return in_unit_range(batch) if batch.dtype.kind == "f" else batch


def _photo_batches(pixels: Stream, max_size: int) -> Iterator[_Batch]:
    size = _batch_size(pixels.size, max_size)
    for start in range(0, pixels.size, size):
        rows = np.arange(start, min(start + size, pixels.size))
        yield _Batch(rows, functools.partial(_read_pixels, pixels, rows), size)


def _text_batches(
    backbone: Backbone, texts: Integer[np.ndarray, "texts length"], tokens: int
) -> Iterator[_Batch]:
    """Batches of texts of similar length, longest first."""
    for start in range(0, len(texts), _SORTED_AT_ONCE):
        ids = texts[start : start + _SORTED_AT_ONCE]
        lengths = attention_mask(ids).sum(1)
        remaining = np.argsort(-lengths, stable=True)
        while len(remaining):
            width = min(
                _padded_length(int(lengths[remaining[0]])), len(backbone.weights["positions"])
            )
            size = _batch_size(len(texts), max(tokens // width, 1))
            rows, remaining = remaining[:size], remaining[size:]
            yield _Batch(start + rows, functools.partial(_pad_or_truncate, ids[rows], width), size)


def _batch_size(count: int, max_size: int) -> int:
    """`max_size` or, for fewer inputs, a power of two, so that few shapes are compiled."""
    return min(max_size, 1 << (count - 1).bit_length())


def _padded_length(length: int) -> int:
    """Round up to 8, 12, 16, 24, 32, 48 or 64, then to powers of two, as long texts are rare."""
    power = max(8, 1 << (length - 1).bit_length())
    return power * 3 // 4 if 8 < length <= power * 3 // 4 <= 48 else power


def _pad_or_truncate(
    ids: Integer[np.ndarray, "rows length"], width: int
) -> Integer[np.ndarray, "rows width"]:
    return np.pad(ids, ((0, 0), (0, width)), constant_values=PADDING)[:, :width]
