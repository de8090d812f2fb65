"""Applying a photo's EXIF orientation, even if the rest of its EXIF data is malformed."""

import contextlib
import struct

from PIL import ExifTags, Image

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The `struct` format of each of EXIF's integer types.
_INTEGERS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}
_METADATA = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")


def orientation_of(photo: Image.Image) -> int | None:
    """The EXIF or XMP orientation that is still to be applied once the photo is loaded."""
    photo.load()
    with contextlib.suppress(struct.error):
        if found := _orientation_tag(photo.info.get("exif") or b""):
            return found
    with contextlib.suppress(Exception):  # The pixels are usable even if the metadata is not.
        return int(photo.getexif().get(ExifTags.Base.Orientation, 1))


def _orientation_tag(exif: bytes) -> int | None:
    """Read only the orientation tag, since Pillow stops at the first tag with a bad offset."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    (start,) = struct.unpack_from(f"{order}I", exif, 4)
    (count,) = struct.unpack_from(f"{order}H", exif, start)
    for entry in range(start + 2, start + 2 + 12 * count, 12):
        tag, kind = struct.unpack_from(f"{order}HH", exif, entry)
        if tag == ExifTags.Base.Orientation and kind in _INTEGERS:
            return struct.unpack_from(order + _INTEGERS[kind], exif, entry + 8)[0]


def upright(photo: Image.Image, orientation: int | None) -> Image.Image:
    """Apply the orientation, and drop the metadata so that it cannot be applied twice."""
    if orientation not in _TRANSPOSES:
        return photo
    turned = photo.transpose(_TRANSPOSES[orientation])
    turned.info = {name: value for name, value in photo.info.items() if name not in _METADATA}
    return turned
