import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from calibrax_fn import data
from tests.backbones import tiny

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "rgb"),
    [
        ("RGB", (200, 100, 50), "a.JPG", (200, 100, 50)),
        ("RGB", (200, 100, 50), "a.avif", (200, 100, 50)),
        ("RGB", (200, 100, 50), "a.webp", (200, 100, 50)),
        ("1", 1, "a.png", (255, 255, 255)),
        ("L", 90, "a.jpeg", (90, 90, 90)),
        ("I;16", 90 * 257, "a.png", (90, 90, 90)),
        ("I;16B", 90 * 257, "a.tif", (90, 90, 90)),
        ("I;16", 90 * 257, "a.pgm", (90, 90, 90)),
        ("F", 0.4, "a.tiff", (102, 102, 102)),
        ("P", (200, 100, 50), "a.gif", (200, 100, 50)),
        ("LA", (0, 51), "a.png", (204, 204, 204)),
        ("RGBA", (255, 0, 0, 128), "a.png", (255, 127, 127)),
        ("CMYK", (0, 255, 255, 0), "a.jpg", (255, 0, 0)),
    ],
)
def test_every_kind_of_photo_keeps_its_colour(tmp_path, mode, colour, name, rgb):
    Image.new(mode, (64, 48), colour).save(tmp_path / name)
    pixels = data.load_photo(tmp_path / name, size=4)
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels, np.broadcast_to(rgb, (4, 4, 3)), atol=3)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_a_box_is_cut_from_the_upright_photo(tmp_path, name, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(tmp_path / name, exif=exif)
    upright = np.rot90(PIXELS, turns)
    np.testing.assert_array_equal(data.open_photo(tmp_path / name), upright)
    np.testing.assert_array_equal(
        data.open_photo(tmp_path / name, box=(-3, 2, 5, 99)), upright[2:, :5]
    )


def test_a_transparent_palette_entry_becomes_white(tmp_path):
    Image.new("P", (1, 1), (200, 100, 50)).save(tmp_path / "a.png", transparency=0)
    assert data.open_photo(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_size_keeps_the_centre(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    np.testing.assert_array_equal(data.load_photo(tmp_path / "a.png", size=6), PIXELS[:, 2:8])


def test_faults_name_the_photo(tmp_path):
    photo = tmp_path / "a.jpg"
    with pytest.raises(FileNotFoundError, match=r"a\.jpg"):
        data.open_photo(photo)
    Image.fromarray(np.tile(PIXELS, (20, 20, 1))).save(photo)
    with pytest.raises(ValueError, match=r"a\.jpg.*holds none of its 200 × 120"):
        data.open_photo(photo, box=(300, 0, 400, 50))
    with pytest.raises(ValueError, match="either `size` or `transform`"):
        data.load_photo(photo)
    for content in (photo.read_bytes()[:2000], b"<html>", b""):
        photo.write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.jpg cannot be read"):
            data.load_photo(photo, size=4)


@pytest.mark.parametrize("side", [23_000, 100_000])
def test_an_absurd_size_is_refused_from_the_header(tmp_path, side):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    png = bytearray((tmp_path / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    with pytest.raises(ValueError, match=r"a\.png is over the limit of 500 megapixels"):
        data.open_photo(tmp_path / "a.png")


def test_pillows_lower_limit_neither_applies_nor_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5)
    Image.fromarray(PIXELS).save(tmp_path / "a.tif")
    photo = data.open_photo(tmp_path / "a.tif", box=(0, 0, 9, 6))
    np.testing.assert_array_equal(photo, PIXELS[:, :9])
    assert Image.MAX_IMAGE_PIXELS == 5


def test_heic_is_read_by_content_and_turned_once(tmp_path):
    photo, exif = Image.new("RGB", (64, 48), (200, 100, 50)), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(photo).save(tmp_path / "a.jpg", exif=exif.tobytes())
    pixels = np.asarray(data.open_photo(tmp_path / "a.jpg"))
    np.testing.assert_allclose(pixels, np.broadcast_to((200, 100, 50), (64, 48, 3)), atol=3)


TEXT_THEN_PHOTOS = """
import sys
from calibrax_fn import backbones, data

bert, *photos = sys.argv[1:]
backbones.features(backbones.load(bert), ["a b"])
for photo in photos:
    assert "pi_heif" not in sys.modules
    data.open_photo(photo)
assert "pi_heif" in sys.modules and "pillow_heif" not in sys.modules
"""


@pytest.mark.slow
def test_only_a_heic_photo_imports_its_decoder(tmp_path):
    photo, paths = Image.fromarray(PIXELS), [tmp_path / "a.jpg", tmp_path / "b.heic"]
    photo.save(paths[0])
    pillow_heif.from_pillow(photo).save(paths[1])
    command = [sys.executable, "-c", TEXT_THEN_PHOTOS, tiny.write_bert(tmp_path), *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    "malformed",
    [(0x010F, 2, 40, 9999), (0x011A, 2, 4, 0x41414141), (0x8769, 4, 1, 9999), (0x0110, 99, 1, 0)],
    ids=["points outside", "text for a number", "lost directory", "no such type"],
)
def test_a_malformed_exif_tag_leaves_the_photo_upright(tmp_path, name, order, malformed):
    entries = {
        malformed[0]: struct.pack(f"{order}HHII", *malformed),
        0x0112: struct.pack(f"{order}HHIHH", 0x0112, 3, 1, 6, 0),
    }
    exif = b"Exif\0\0" + (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 2)
    exif += b"".join(entries[tag] for tag in sorted(entries)) + bytes(4)
    Image.fromarray(PIXELS).save(tmp_path / name, exif=exif)
    Image.fromarray(PIXELS).save(tmp_path / f"plain-{name}")
    photo = data.open_photo(tmp_path / name)
    np.testing.assert_array_equal(photo, np.rot90(data.open_photo(tmp_path / f"plain-{name}"), -1))
    assert 0x0112 not in photo.getexif()


def test_all_bad_photos_are_listed_and_the_error_for_one_says_how(tmp_path):
    paths = [tmp_path / f"{n}.jpg" for n in range(40)]
    for path in paths[:-1]:
        Image.fromarray(np.tile(PIXELS, (20, 20, 1))).save(path)
    for path in (paths[3], paths[20]):
        path.write_bytes(path.read_bytes()[:-300])
    boxes = np.full((40, 4), np.nan)
    boxes[7], boxes[8] = (300, 0, 400, 50), (0, 0, 9, 9)
    bad = data.find_bad_photos(data.Photos(paths, ["ant"] * 40, boxes=boxes))
    assert list(bad) == [str(paths[row]) for row in (3, 7, 20, 39)]
    assert "truncated" in bad[str(paths[20])]
    assert data.find_bad_photos(paths[4:20]) == {}
    with pytest.raises(ValueError, match=r"3\.jpg cannot be read.*find_bad_photos"):
        data.open_photo(paths[3])
