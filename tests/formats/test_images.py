"""Pictures, as cameras and editors save them."""

import itertools
import struct
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import nnc
from tests.formats import tiff

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GRAY = RGB[..., 0]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("rgb.png")

    def read(*paths, shape=("h", "w", 3), dtype="uint8", **image):
        graph = nnc.Graph()
        graph.input("x", shape, dtype)
        graph.preprocess("x", image=image)
        found = nnc.read_input(graph, "x", *paths)
        assert found.dtype == graph["x"].dtype.numpy
        return found

    return read


@pytest.mark.parametrize("name", ["my é.PNG", "a.bmp", "a.tiff", "a.webp", "a.ppm", "a.gif"])
def test_formats(read, name):
    Image.fromarray(RGB).save(name, lossless=True)
    assert np.array_equal(read(name), RGB)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, RGB[:, ::-1]), (3, RGB[::-1, ::-1]), (6, np.rot90(RGB)), (8, np.rot90(RGB, -1))],
)
@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.jpg"])
def test_a_photo_is_turned_upright(read, name, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    lossless = {"quality": 100, "subsampling": 0} if name == "a.jpg" else {}
    Image.fromarray(stored).save(name, exif=exif, **lossless)
    np.testing.assert_allclose(read(name).astype(int), RGB, atol=4 if lossless else 0)


# How a camera stores the upright picture, for each EXIF orientation.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("mode", ["L", "P", "I;16", "RGB", "RGBA", "CMYK"])
def test_every_orientation_of_every_mode(read, mode, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    stored = STORED[orientation](GRAY)
    picture = Image.fromarray(stored * np.uint16(257) if mode == "I;16" else stored).convert(mode)
    files = {"a.tiff": {}, "b.tiff": {"compression": "tiff_lzw"}, "a.png": {}}
    for name in list(files)[: 2 if mode == "CMYK" else 3]:
        picture.save(name, exif=exif, **files[name])
        assert np.array_equal(read(name, shape=(4, 6)), GRAY), name


def exif_block(*entries):
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    ("exif", "shape"),
    [
        (exif_block((274, 3, 1, b"\6"), (282, 2, 3, b"72")), (6, 4, 3)),
        (exif_block((274, 3, 1, b"\6"), (34665, 2, 3, b"no")), (6, 4, 3)),
        (exif_block((274, 3, 1, b"\6"), (34853, 4, 1, b"\xff\xff")), (6, 4, 3)),
        (exif_block((274, 3, 1, b"\0")), (4, 6, 3)),
        (b"Exif\0\0not a block", (4, 6, 3)),
        (b"Exif\0\0II*\0", (4, 6, 3)),
    ],
    ids=["text for a number", "text for a link", "wild link", "orientation 0", "junk", "cut"],
)
def test_only_the_orientation_of_the_exif_block_matters(read, name, exif, shape):
    Image.fromarray(RGB).save(name, exif=exif)
    assert read(name).shape == shape


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(
    ("bits", "photometric"),
    [
        *itertools.product([1, 2, 4, 8, 16], [tiff.WHITE_IS_ZERO, tiff.BLACK_IS_ZERO]),
        (12, tiff.BLACK_IS_ZERO),
    ],
)
def test_a_gray_tiff_says_what_white_is(read, bits, photometric, deflate):
    top = 2**bits - 1
    samples = np.array([[0, 1, top // 2], [top - 1, top, 0]])
    data = tiff.tiff(np.rot90(samples), bits, photometric, deflate=deflate, tags={274: [6]})
    Path("a.tiff").write_bytes(data)
    expected = top - samples if photometric == tiff.WHITE_IS_ZERO else samples
    assert np.array_equal(read("a.tiff", shape=(2, 3), dtype="int32", range=[0, top]), expected)


def test_premultiplied_gray(read):
    data = tiff.tiff([[[51, 51], [0, 255]]], 8, tiff.BLACK_IS_ZERO, tags={338: [1]})
    Path("a.tiff").write_bytes(data)
    assert read("a.tiff", shape=(1, 2), background="black").tolist() == [[51, 0]]


@pytest.mark.parametrize(("bits", "deflate"), [(8, False), (8, True), (16, True)])
def test_separate_planes(read, bits, deflate):
    samples = RGB.astype(int) * (2**bits // 255)
    Path("a.tiff").write_bytes(tiff.tiff(samples, bits, tiff.RGB, deflate=deflate, planar=True))
    assert np.array_equal(read("a.tiff"), RGB)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tiff.tiff(GRAY, 8, tiff.BLACK_IS_ZERO, tags={339: [2]}), "no fixed white"),
        (tiff.tiff(RGB, 16, tiff.RGB, planar=True), "separate planes"),
        (tiff.tiff(GRAY, 8, tiff.WHITE_IS_ZERO, planar=True), "separate planes"),
        (tiff.tiff(GRAY, 4, tiff.BLACK_IS_ZERO, planar=True), "separate planes"),
        (
            tiff.tiff(RGB[..., :2], 8, 1, planar=True, deflate=True, tags={338: [2]}),
            "separate planes",
        ),
        (tiff.tiff(GRAY, 10, tiff.BLACK_IS_ZERO), "pixels of a kind that Pillow reads"),
    ],
    ids=["signed", "16-bit planes", "inverted plane", "4-bit plane", "alpha plane", "10 bits"],
)
def test_a_tiff_that_would_be_misread_is_refused(read, data, message):
    Path("a.tiff").write_bytes(data)
    with pytest.raises(nnc.FileError, match=f"^a.tiff: .*{message}"):
        read("a.tiff")


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", GRAY),
        *[(name, GRAY.astype(np.uint16) * 257) for name in ("a.png", "a.pgm", "a.tiff")],
        ("a.tiff", (GRAY.astype(np.uint16) * 257).astype(">u2")),
    ],
)
def test_gray_fills_every_channel(read, name, pixels):
    Image.fromarray(pixels).save(name)
    assert np.array_equal(read(name, shape=(4, 6)), GRAY)
    assert np.array_equal(read(name, shape=(4, 6, 4), layout="hwc")[..., 3], np.full((4, 6), 255))
    assert np.array_equal(read(name), np.dstack([GRAY] * 3))


def test_sixteen_bits_are_kept(read):
    Image.fromarray(np.uint16([[1, 65534, 7]])).save("a.png", transparency=7)
    assert read("a.png", shape=(1, 3), dtype="int32", range=[0, 65535]).tolist() == [
        [1, 65534, 65535]
    ]
    assert read("a.png", shape=(1, 3, 4), layout="hwc")[0, :, 3].tolist() == [255, 255, 0]


@pytest.mark.parametrize(("mode", "name"), [("P", "a.png"), ("CMYK", "a.tiff"), ("RGBA", "a.png")])
def test_other_modes(read, mode, name):
    Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE).save(name)
    assert np.array_equal(read(name), RGB)


def test_what_is_transparent_shows_the_background(read):
    pixels = np.uint8([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 51]]])
    Image.fromarray(pixels).save("a.png")
    assert read("a.png").tolist() == [[[10, 20, 30], [255] * 3, [204] * 3]]
    assert read("a.png", background="black").tolist() == [[[10, 20, 30], [0] * 3, [0] * 3]]
    assert np.array_equal(read("a.png", shape=("h", "w", 4)), pixels)
    indexed = Image.fromarray(np.uint8([[0, 1]]))
    indexed.putpalette([1, 2, 3, 4, 5, 6])
    indexed.save("p.png", transparency=1)
    assert read("p.png").tolist() == [[[1, 2, 3], [255] * 3]]


def test_normalisation_and_layouts(read):
    mean, std = [0.1, 0.2, 0.3], [2, 3, 4]
    found = read("rgb.png", shape=("n", 3, 4, 6), dtype="float32", mean=mean, std=std)
    assert np.array_equal(found[0], np.float32((RGB / 255 - mean) / std).transpose(2, 0, 1))
    assert np.array_equal(read("rgb.png", color="bgr", range=[255, 0]), 255 - RGB[..., ::-1])
    luma = read("rgb.png", shape=("n", 1, "h", "w"))[0, 0]
    np.testing.assert_allclose(luma, RGB @ [0.299, 0.587, 0.114], atol=0.51)


def test_resizing_and_cropping(read):
    doubled = RGB.repeat(2, 0).repeat(2, 1)
    assert np.array_equal(read("rgb.png", resize=8, filter="nearest"), doubled)
    assert np.array_equal(read("rgb.png", resize=[4, 12], filter="nearest"), RGB.repeat(2, 1))
    assert np.array_equal(read("rgb.png", crop=[2, 4]), RGB[1:3, 1:5])
    square = read("rgb.png", shape=(8, 8, 3), resize=8, filter="nearest")
    assert np.array_equal(square, doubled[:, 2:10])


def test_files_and_folders_make_a_batch(read):
    Path("shots").mkdir()
    for level in (10, 2, 1):
        Image.new("L", (level, 3), level).save(f"shots/IMG{level}.png")
    Path("shots/._IMG1.png").write_text("left by a Mac")
    Path("shots/Thumbs.db").write_text("left by Windows")
    found = read("shots/IMG2.png", "shots", shape=("n", 1, 1, 1), layout="nchw", resize=1)
    assert found.ravel().tolist() == [2, 1, 2, 10]


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ("absent.png", {}, "absent.png: cannot read it: No such file"),
        ("text.png", {}, "text.png: expected an image in one of JPEG, PNG"),
        ("cut.png", {}, "cut.png: cannot read it as an image: .*truncated"),
        ("film.gif", {}, "film.gif: it has several frames"),
        ("depth.tiff", {}, "depth.tiff: its pixels have no fixed white"),
        ("empty", {}, "empty: there are no images"),
        ("rgb.png rgb.png", {}, "rgb.png: shape .* takes one image"),
        ("rgb.png small.png", {"shape": ("n", 3, "h", "w")}, "small.png: it comes to .3, 2, 2."),
        ("rgb.png", {"shape": (8, 8, 3)}, "rgb.png: it comes to .4, 6, 3., .* state a resize"),
        ("rgb.png", {"crop": 5}, "rgb.png: cannot crop .5, 5. from .4, 6."),
        ("rgb.png", {"resize": 60000}, "rgb.png: .* over the limit"),
        ("rgb.png", {"mean": 300}, "rgb.png: uint8 cannot hold"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(read, paths, options, message):
    Path("text.png").write_text("<html>")
    Path("cut.png").write_bytes(Path("rgb.png").read_bytes()[:-40])
    Path("empty").mkdir()
    Image.new("L", (2, 2)).save("small.png")
    Image.new("F", (2, 2)).save("depth.tiff")
    Image.new("L", (2, 2)).save("film.gif", append_images=[Image.new("L", (2, 2), 9)])
    with pytest.raises(nnc.Error, match=f"^{message}"):
        read(*paths.split(), **options)


def test_a_picture_of_the_wrong_size_is_refused_before_it_becomes_floats(read):
    Image.new("1", (2000, 2000)).save("a.png")
    tracemalloc.start()
    try:
        with pytest.raises(nnc.ShapeError, match="does not suit"):
            read("a.png", shape=(8, 8, 3))
        assert tracemalloc.get_traced_memory()[1] < 3 * 2000 * 2000
    finally:
        tracemalloc.stop()


def test_preprocessing_is_never_guessed(read):
    graph = nnc.Graph()
    graph.input("x", (4, 6, 3))
    with pytest.raises(nnc.GraphError, match=r"^rgb.png: .* give the input a key such as `image: "):
        nnc.read_input(graph, "x", "rgb.png")


def test_without_pillow_the_message_names_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(nnc.FileError, match="pip install pillow"):
        read("rgb.png")
