"""Reading photos with more than 8 bits per channel, which Pillow truncates or misreads."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Integer
from PIL import Image

from calibrax_fn._contract.extras import needs_extra
from calibrax_fn.data._levels import Samples
from calibrax_fn.data._tables import FilePath

# Phones reach 200 megapixels, and cameras that shift their sensor just over 400.
MAX_PIXELS = 500_000_000

_NETPBM_HEADER = re.compile(rb"P([2356])(?:(?:\s|#[^\r\n]*+)++(\d++)){3}\s")
_PNG_BIT_DEPTH = 24
_SIXTEEN_BITS = 0, 65535
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_TIFF_COLOURS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3}


def high_depth_tiff(path: FilePath) -> tuple[Samples, int] | None:
    """The samples and orientation of a TIFF's first page, if it is grey or RGB and over 8 bits."""
    with needs_extra("data"):
        import tifffile
    with tifffile.TiffFile(path) as tiff:
        if not tiff.pages:
            raise ValueError("it has no picture, as happens when a TIFF is cut short.")
        page = tiff.pages.first
        colours = _TIFF_COLOURS.get(page.photometric)
        bits = int(np.max(page.bitspersample))
        if bits <= 8 or colours is None:
            return None
        if page.imagewidth * page.imagelength > MAX_PIXELS:
            raise Image.DecompressionBombError
        # The axes are planes, depth, height, width, and the samples within a plane.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        channels = np.concatenate(list(planes), -1)
        ranges = _tiff_ranges(page.tags, channels.dtype, bits)
        values, opacity = channels[..., :colours], None
        first_extra = page.extrasamples[0] if page.extrasamples else None
        if first_extra in (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA):
            opaque = 1 if channels.dtype.kind == "f" else 2**bits - 1
            opacity = channels[..., colours, None].astype(np.float32) / opaque
            if first_extra == tifffile.EXTRASAMPLE.ASSOCALPHA:
                values = np.minimum(values / np.maximum(opacity, 1e-6), opaque)
        elif channels.shape[-1] > colours == 1:
            raise ValueError(f"it has {channels.shape[-1]} bands, and does not say they are RGB.")
        inverted = page.tags.valueof("PhotometricInterpretation") == _WHITE_IS_ZERO
        return Samples(values, ranges, opacity, inverted), int(page.tags.valueof("Orientation", 1))


def _tiff_ranges(tags: Any, dtype: np.dtype, bits: int) -> list[tuple[float, float]]:
    lowest = np.min(tags.valueof("SMinSampleValue", 0)).item()
    highest = (name for name in ("SMaxSampleValue", "MaxSampleValue") if name in tags)
    stated = [(lowest, np.max(tags.valueof(name)).item()) for name in highest]
    if dtype.kind == "f":
        return [(0, 1), *stated]
    if dtype.kind == "i":
        # Pillow saves what it read from 16 bits as signed 32-bit integers.
        return [*stated, (0, min(2 ** (bits - 1) - 1, 65535))]
    return [*stated, (0, 2**bits - 1)]


def high_depth_samples(path: FilePath, photo: Image.Image) -> Samples | None:
    """The samples of a photo that Pillow has opened, or `None` if it has at most 8 bits."""
    if photo.format in ("PNG", "PPM"):
        content = Path(path).read_bytes()
        if photo.format == "PNG" and content[_PNG_BIT_DEPTH] == 16:
            return _png(content)
        if (header := _NETPBM_HEADER.match(content)) and int(header[2]) > 255:
            return _netpbm(content, header, photo)
    if photo.mode.startswith(("I", "F")):
        return Samples(
            np.asarray(photo)[..., None], [(0, 1) if photo.mode == "F" else _SIXTEEN_BITS]
        )
    return None


def _netpbm(content: bytes, header: re.Match[bytes], photo: Image.Image) -> Samples:
    shape = photo.height, photo.width, len(photo.getbands())
    body, count = content[header.end() :], int(np.prod(shape))
    if header[1] in b"56":
        values = np.frombuffer(body, ">u2", count)
    else:
        values = np.array(re.sub(rb"#.*", b"", body).split()[:count], int)
    return Samples(values.reshape(shape), [(0, int(header[2]))])


def _png(content: bytes) -> Samples:
    with needs_extra("data"):
        import imagecodecs
    # The decoder turns a transparent colour, the tRNS chunk, into an alpha channel.
    channels = np.atleast_3d(imagecodecs.png_decode(content))
    colours = 1 if channels.shape[-1] < 3 else 3
    values, alpha = channels[..., :colours], channels[..., colours:]
    bits = max(_significant_bits(content)[:colours], default=16)
    unscaled = [(0, 2**bits - 1)] if 0 < bits < 16 and not _scaled_up(values, bits) else []
    opacity = alpha.astype(np.float32) / 65535 if alpha.size else None
    return Samples(values, [*unscaled, _SIXTEEN_BITS], opacity)


def _significant_bits(content: bytes) -> bytes:
    """The sBIT chunk of a PNG, which comes before its pixels and which no decoder reports."""
    start, kind = 8, b""
    while kind != b"IDAT":
        length, kind = struct.unpack_from(">I4s", content, start)
        if kind == b"sBIT":
            return content[start + 8 : start + 8 + length]
        start += length + 12
    return b""


def _scaled_up(values: Integer[np.ndarray, "*shape"], bits: int) -> bool:
    """Whether the samples were scaled up to 16 bits. PNG requires it, but some cameras skip it."""
    step = 2 ** (16 - bits)
    stretched = values // step * np.float32(65535 / (2**bits - 1))
    return not (values % step).any() or bool((np.abs(values - stretched) <= 1).all())
