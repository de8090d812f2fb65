"""Photos of more than 8 bits a sample show the picture that their tags describe."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from calibrax_fn import data

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = RGB[..., :1]
HALF_CLEAR = np.indices(GREY.shape)[1] < 5


def scaled(pixels, white):
    return np.round(pixels * (white / 255)).astype(np.uint16)


def check(path, expected, **options):
    pixels = np.asarray(data.open_photo(path, **options))
    np.testing.assert_array_equal(pixels, np.broadcast_to(expected, (*expected.shape[:2], 3)))


def write_png(path, values, **chunks):
    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    content = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items():
        chunk = name.encode() + body
        content += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb"])
def test_a_tiffs_bits_and_photometric(tmp_path, bits, photometric):
    pixels = RGB if photometric == "rgb" else GREY
    values = scaled(255 - pixels if photometric == "miniswhite" else pixels, 2**bits - 1)
    options = {"photometric": photometric, "bitspersample": bits}
    tifffile.imwrite(tmp_path / "a.tif", values.squeeze(), **options)
    check(tmp_path / "a.tif", pixels)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (scaled(RGB, 4095), {"extratags": [(281, "H", 3, [4095] * 3)]}, RGB),
        (scaled(RGB, 65535), {"extratags": [(281, "H", 3, [255] * 3)]}, RGB),
        (scaled(RGB, 65535), {"extratags": [(274, "H", 1, 6)]}, np.rot90(RGB, -1)),
        (scaled(RGB, 65535), {"compression": "lzw", "byteorder": ">"}, RGB),
        (scaled(RGB, 65535).transpose(2, 0, 1), {"planarconfig": "separate"}, RGB),
        (np.float32(RGB / 255), {}, RGB),
        (RGB - np.float32(9), {"extratags": [(340, "f", 1, -9), (341, "f", 1, 246)]}, RGB),
        *(
            (
                scaled(np.dstack([RGB, 255 * HALF_CLEAR]) * HALF_CLEAR, 65535),
                {"extrasamples": [kind]},
                np.where(HALF_CLEAR, RGB, 255),
            )
            for kind in ("assocalpha", "unassalpha")
        ),
    ],
)
def test_a_tiffs_other_tags(tmp_path, values, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", **options)
    check(tmp_path / "a.tif", expected)


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])
def test_a_pngs_transparency(tmp_path, pixels):
    values = scaled(pixels, 65535)
    values[HALF_CLEAR[..., 0]] = 1000
    expected = np.where(HALF_CLEAR, 255, pixels)
    check(
        write_png(tmp_path / "a.png", values, tRNS=values[0, 0].astype(">u2").tobytes()), expected
    )
    check(write_png(tmp_path / "b.png", np.dstack([values, 65535 * ~HALF_CLEAR])), expected)


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])
def test_a_pngs_significant_bits_whether_stretched_or_not(tmp_path, pixels):
    twelve, bits = scaled(pixels, 4095), bytes([12] * pixels.shape[-1])
    for values in (twelve, twelve << 4 | twelve >> 8):
        check(write_png(tmp_path / "a.png", values, sBIT=bits), pixels)
    dim = twelve // 20 << 4
    with pytest.warns(UserWarning, match="nearly all its levels"):
        check(write_png(tmp_path / "a.png", dim, sBIT=bits), np.round(dim / 257))


@pytest.mark.parametrize(
    ("magic", "pixels"), [("P2", GREY), ("P3", RGB), ("P5", GREY), ("P6", RGB)]
)
def test_netpbms_maxval(tmp_path, magic, pixels):
    values = scaled(pixels, 1023).astype(">u2")
    body = values.tobytes() if magic > "P3" else " ".join(map(str, values.ravel())).encode()
    (tmp_path / "a.pnm").write_bytes(f"{magic}\n# 5 cats\n10 6\n1023\n".encode() + body)
    check(tmp_path / "a.pnm", pixels)


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])
def test_a_range_that_no_tag_tells_is_asked_for(tmp_path, pixels):
    path, span = write_png(tmp_path / "a.png", scaled(pixels, 4095)), {"pixel_range": (0, 4095)}
    photos = data.Photos([path] * 3, ["a"] * 3)
    with pytest.warns(UserWarning, match=r"a\.png has values.*`pixel_range`") as caught:
        list(map(data.photo_stream(photos, size=6).transform, range(3)))
    assert len(caught) == 1
    check(path, pixels, **span)
    expected = np.broadcast_to(pixels[:, 2:8], (6, 6, 3))
    np.testing.assert_array_equal(data.load_photo(path, size=6, **span), expected)
    np.testing.assert_array_equal(data.photo_stream(photos, size=6, **span).transform(0), expected)
    assert data.find_bad_photos(photos, **span) == {}


def test_a_narrow_band_warns_but_a_dim_photo_from_8_bits_does_not(tmp_path):
    check(write_png(tmp_path / "a.png", scaled(GREY // 20, 65535)), GREY // 20)
    path = write_png(tmp_path / "a.png", GREY + np.uint16(29_000))
    with pytest.warns(UserWarning, match="nearly all its levels"):
        data.open_photo(path)
    check(path, np.minimum(GREY, 51) * 5, pixel_range=(29_000, 29_051))


def test_values_outside_the_tags_range_need_one_stated(tmp_path):
    Image.fromarray(np.float32(GREY[..., 0])).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif.*not 0 to 1.*`pixel_range`"):
        data.open_photo(tmp_path / "a.tif")
    check(tmp_path / "a.tif", GREY, pixel_range=(0, 255))
    with pytest.raises(ValueError, match=r"must be \(lowest, highest\)"):
        data.open_photo(tmp_path / "a.tif", pixel_range=(255, 0))
    Image.fromarray(RGB).save(tmp_path / "a.tif")
    check(tmp_path / "a.tif", RGB, pixel_range=(0, 4095))


def test_a_deep_file_that_is_cut_short_is_named(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", scaled(RGB, 65535))
    for path in (tmp_path / "a.tif", write_png(tmp_path / "a.png", scaled(RGB, 65535))):
        path.write_bytes(path.read_bytes()[:-60])
        assert list(data.find_bad_photos([path])) == [str(path)]
