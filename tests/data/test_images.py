"""Image folders, and through them the cache."""

import os
import struct
import unicodedata

import numpy as np
import pytest
from PIL import Image

from normfed import data
from normfed.errors import InputError

X = np.random.default_rng(0).integers(0, 256, (8, 5, 6, 3), np.uint8)
GREY = X[..., 0]


def save(path, pixels, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).convert(mode).save(path, **options)


def write(folder, x=X, train="train", test="test", formats=((".png", None),)):
    """Three training images and then one test image for each of two classes."""
    places = [f"{train}/cat"] * 3 + [f"{train}/dog"] * 3 + [f"{test}/cat", f"{test}/dog"]
    for i, (place, pixels) in enumerate(zip(places, x, strict=True)):
        suffix, mode = formats[i % len(formats)]
        save(folder / place / f"{i}{suffix}", pixels, mode, lossless=True)


def assert_loads(folder, x=X):
    train, test, names = data.load(folder)
    np.testing.assert_array_equal(np.concatenate([train.x, test.x]), x, strict=True)
    assert (train.y.tolist(), test.y.tolist()) == ([0, 0, 0, 1, 1, 1], [0, 1])
    assert names == ("cat", "dog")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("train", "val"),
        ("Training", "Validation"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("unzipped here/train", "unzipped here/test"),
    ],
)
def test_split_folders_as_people_name_them(tmp_path, train, test):
    write(tmp_path, train=train, test=test)
    assert_loads(tmp_path)


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("train", "test", ["extra_train", "train_extra"]),
        ("train", "test", ["Training", "test_hard"]),
        ("Training", "val", ["train_extra", "val_hard"]),
        ("train", "test", ["val_a", "val_b"]),
    ],
)
def test_the_most_exact_folder_name_wins(tmp_path, caplog, train, test, others):
    write(tmp_path, train=train, test=test)
    for other in others:
        save(tmp_path / other / "cat/0.png", X[0])
    assert_loads(tmp_path)
    assert f": {', '.join(others)}." in caplog.text


def test_mixed_formats_and_opaque_alpha(tmp_path):
    write(tmp_path, formats=[(".PNG", "RGBA"), (".Bmp", None), (".tiff", None), (".webp", None)])
    assert_loads(tmp_path)


def test_grey_in_any_mode_has_one_channel(tmp_path):
    formats = [(".png", "L"), (".png", "LA"), (".gif", "P"), (".webp", "RGB"), (".pgm", "L")]
    write(tmp_path, GREY, formats=formats)
    save(tmp_path / "train/cat/0.png", GREY[0].astype(np.uint16) * 257)
    assert_loads(tmp_path, GREY[..., None])


def test_32_bit_integers_from_0_to_255_keep_their_values(tmp_path):
    pixels = GREY.copy()
    pixels[0] = 200
    write(tmp_path, pixels.astype(np.int32), formats=[(".tiff", None)])
    assert_loads(tmp_path, pixels[..., None])


@pytest.mark.parametrize("value", [256, 70_000, -1000])
@pytest.mark.parametrize("position", [0, 7])
def test_other_32_bit_integers_keep_their_values_as_floats(tmp_path, position, value):
    pixels = GREY.astype(np.int32)
    pixels[position, 0, 0] = value
    write(tmp_path, pixels, formats=[(".tiff", None)])
    assert_loads(tmp_path, pixels[..., None].astype(np.float32))


def test_unsigned_32_bit_integers_do_not_wrap_around(tmp_path):
    write(tmp_path, np.full(GREY.shape, -(2**31), np.int32), formats=[(".tiff", None)])
    # Pillow writes only signed ones, so the tag SampleFormat is changed from 2 to 1.
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, value) for value in (2, 1))
    for path in tmp_path.rglob("*.tiff"):
        path.write_bytes(path.read_bytes().replace(signed, unsigned))
    assert_loads(tmp_path, np.full((8, 5, 6, 1), 2**31, np.float32))


@pytest.mark.parametrize("suffix", [".tiff", ".png", ".pgm"])
def test_16_bit_grey_is_reduced_to_8_bits(tmp_path, suffix):
    write(tmp_path, GREY.astype(np.uint16) * 257, formats=[(suffix, None)])
    assert_loads(tmp_path, GREY[..., None])


def test_float_pixels_are_refused(tmp_path):
    write(tmp_path, GREY.astype(np.float32), formats=[(".tiff", None)])
    with pytest.raises(InputError, match=r"0\.tiff has float32 pixels"):
        data.load(tmp_path)


def test_grey_among_colour_is_repeated(tmp_path):
    write(tmp_path, [GREY[0], *X[1:7], GREY[7]])
    expected = X.copy()
    expected[[0, 7]] = GREY[[0, 7], ..., None]
    assert_loads(tmp_path, expected)


def test_images_load_as_a_viewer_shows_them(tmp_path):
    write(tmp_path)
    ink = np.zeros((5, 6, 4), np.uint8)
    ink[2, :, 3] = 255  # a black line on nothing
    save(tmp_path / "train/cat/0.png", ink)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    save(tmp_path / "train/cat/1.png", np.rot90(X[1]), exif=exif)
    expected = X.copy()
    expected[0] = 255
    expected[0, 2] = 0
    assert_loads(tmp_path, expected)


def test_stray_files_are_passed_over(tmp_path, caplog):
    write(tmp_path)
    for name in ".DS_Store", "README.txt", "train/cat/._0.png", "train/dog/Thumbs.db":
        (tmp_path / name).write_text("stray")
    save(tmp_path / "train/.ipynb_checkpoints/0.png", X[0])
    save(tmp_path / "__MACOSX/train/cat/0.png", X[0])
    assert_loads(tmp_path)
    assert not caplog.text
    (tmp_path / "train/cat/9.heic").write_text("unknown format")
    assert_loads(tmp_path)
    assert "9.heic" in caplog.text


@pytest.mark.parametrize("split", ["train", "test"])
def test_class_folders_without_images_get_a_warning(tmp_path, caplog, split):
    write(tmp_path)
    (tmp_path / split / "emu").mkdir()
    (tmp_path / split / "fox/cubs").mkdir(parents=True)
    for _ in "decoded", "cached":
        caplog.clear()
        assert_loads(tmp_path)
        assert f"{split} hold no images: emu, fox." in caplog.text


def test_accents_match_however_they_are_encoded(tmp_path):
    for split, form in ("train", "NFC"), ("test", "NFD"):
        for name in "crème brûlée", "thé":
            save(tmp_path / split / unicodedata.normalize(form, name) / "à b.JPG", X[0])
    dataset = data.load(tmp_path)
    assert dataset.class_names == ("crème brûlée", "thé")
    assert dataset.test.y.tolist() == [0, 1]


def test_val_stands_in_for_a_test_folder_without_classes(tmp_path, caplog):
    write(tmp_path, test="val")
    save(tmp_path / "test/0.png", X[0])
    assert_loads(tmp_path)
    assert "Not using these folders" in caplog.text


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_classes_without_a_test_folder_get_a_hold_out(tmp_path, prefix):
    for name in "ship", "train":
        for i in range(5):
            save(tmp_path / f"{prefix}{name}/{i}.png", X[i])
    train, test, names = data.load(tmp_path)
    assert (names, len(train.y), test.y.tolist()) == (("ship", "train"), 8, [0, 1])


def test_class_names_may_contain_the_word_train_or_test(tmp_path):
    names = ("bullet_train", "cat", "dog", "test tube")
    for name in names:
        for i in range(2):
            save(tmp_path / f"{name}/{i}.png", X[i])
    assert data.load(tmp_path).class_names == names


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        ([], "no images in class folders"),
        (["0.png", "1.png"], "no images in class folders"),
        (["train/0.png", "test/0.png", "other/0.png"], "no images in class folders"),
        (["test/a/0.png", "val/a/0.png"], "needs one train folder"),
        (["cat/0.png", "dog/0.png", "test/0.png"], "needs one train folder"),
        (["train_a/a/0.png", "train_b/a/0.png"], "train_a, train_b; it needs one train folder"),
        (["train/a/0.png", "test_a/a/0.png", "test_b/a/0.png"], "test_a, test_b, train; it needs"),
        (["cat/train/0.png", "dog/train/0.png"], "train folder of its own"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, paths, cause):
    for path in paths:
        save(tmp_path / path, X[0])
    with pytest.raises(InputError, match=cause):
        data.load(tmp_path)


def test_images_of_different_sizes_are_named(tmp_path):
    write(tmp_path)
    save(tmp_path / "test/dog/7.png", X[7, :4])
    with pytest.raises(InputError, match=r"7\.png is 6x4 but .*0\.png is 6x5"):
        data.load(tmp_path)


@pytest.mark.parametrize("keep", [0, 20, 70])
def test_truncated_image_is_named(tmp_path, keep):
    write(tmp_path)
    os.truncate(tmp_path / "train/dog/4.png", keep)
    with pytest.raises(InputError, match=r"Cannot read the image .*4\.png"):
        data.load(tmp_path)


def test_oversized_folder_is_refused_after_one_image(tmp_path):
    save(tmp_path / "a/0.png", np.zeros((3000, 3000, 3), np.uint8))
    (tmp_path / "b").mkdir()
    for i in range(700):
        (tmp_path / f"b/{i}.png").touch()
    with pytest.raises(InputError, match=r"17\.6 GiB in memory; the limit is"):
        data.load(tmp_path)


def test_later_loads_decode_nothing_and_may_be_written_to(tmp_path, monkeypatch):
    write(tmp_path)
    assert_loads(tmp_path)
    monkeypatch.delattr(Image, "open")
    data.load(tmp_path).train.x[:] = 0
    assert_loads(tmp_path)


def test_cache_follows_the_files_and_keeps_one_entry(tmp_path, cache_dir):
    write(tmp_path, formats=[(".bmp", None)])
    assert_loads(tmp_path)
    path = tmp_path / "train/cat/0.bmp"
    before = path.stat()
    save(path, X[1])  # of the same size, and given the same time
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_loads(tmp_path, X[[1, 1, 2, 3, 4, 5, 6, 7]])
    path.unlink()
    np.testing.assert_array_equal(data.load(tmp_path).train.x, X[1:6])
    assert len(list((cache_dir / "data").iterdir())) == 1


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-99], lambda b: b.replace(X[3].tobytes(), bytes(90))]
)
def test_damaged_cache_is_replaced(tmp_path, cache_dir, damage):
    write(tmp_path)
    assert_loads(tmp_path)
    (entry,) = (cache_dir / "data").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert_loads(tmp_path)
    assert X.tobytes() in entry.read_bytes()


def test_unwritable_cache_is_only_a_warning(tmp_path, cache_dir, caplog):
    write(tmp_path)
    (cache_dir / "data").write_text("a file where the folder should be")
    assert_loads(tmp_path)
    assert "NORMFED_CACHE" in caplog.text


def test_resizing_brings_images_of_several_sizes_to_one(tmp_path):
    shapes = [(5, 6), (9, 3), (4, 4), (2, 2)] * 2
    write(tmp_path, [np.full((*shape, 3), 30 * i, np.uint8) for i, shape in enumerate(shapes)])
    with pytest.raises(InputError, match=r"or set data\.resize"):
        data.load(tmp_path)
    for side in 4, 16:
        train, test, _ = data.load(tmp_path, resize=side)
        expected = np.broadcast_to(30 * np.arange(8, dtype=np.uint8), (3, side, side, 8)).T
        np.testing.assert_array_equal(np.concatenate([train.x, test.x]), expected, strict=True)


def test_images_of_one_size_are_stored_no_larger_than_they_are_or_need_to_be(tmp_path):
    write(tmp_path)
    assert data.load(tmp_path, resize=64).train.x.shape == (6, 5, 6, 3)
    assert data.load(tmp_path, resize=4).train.x.shape == (6, 4, 4, 3)
