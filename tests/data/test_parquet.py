"""Parquet files with encoded images, laid out as on Hugging Face."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from normfed import data
from normfed.data import limits, new_examples
from normfed.data.sources import images
from normfed.errors import InputError

NAMES = {"label": ["zebra", "ant"], "site": ["north", "east"]}


def png(level, size=(4, 4), mode="L"):
    content = io.BytesIO()
    Image.new("L", size, level).convert(mode).save(content, "png")
    return content.getvalue()


def write(path, levels, names=NAMES, image="image", records=True, **columns):
    """An image of one grey level for each row. By default the labels alternate."""
    cells = [level if isinstance(level, bytes | None) else png(level) for level in levels]
    cells = [{"bytes": cell, "path": None} for cell in cells] if records else cells
    columns = {"label": [i % 2 for i in range(len(cells))]} | columns
    table = pa.table({image: cells} | {k: v for k, v in columns.items() if v is not None})
    if names:
        features = {
            k: {"_type": "ClassLabel", "names": v} for k, v in names.items() if k in columns
        }
        noted = {"info": {"features": features | {image: {"_type": "Image"}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(noted)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=3)
    return path


def levels(split):
    return split.x[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    "layout",
    [
        "data/train-00000-of-00002 data/train-00001-of-00002 data/test-00000-of-00001",
        "cfg/train-00000-of-00002-9a3f cfg/train-00001-of-00002-01bc cfg/validation-00000-of-00001",
        "default/train/0000 default/train/0001 default/test/0000",
        "training_data/train2 training_data/train10 training_data/dev",
    ],
)
def test_a_download_loads_with_its_labels_and_clients(layout, tmp_path):
    first, second, test = (tmp_path / f"{name}.parquet" for name in layout.split())
    write(first, [0, 1, 2, 3], site=[0, 0, 1, 1])
    write(second, [4, 5], site=[1, 0])
    write(test, [6, 7], site=[1, 0])
    (tmp_path / "README.md").write_text("---\nconfigs: []\n---\n")
    for target in "", "Label":
        found = data.load(tmp_path, target=target, client_feature="site")
        assert (levels(found.train), levels(found.test)) == ([0, 1, 2, 3, 4, 5], [6, 7])
        assert found.class_names == ("zebra", "ant") and found.classes_listed
        assert found.train.y.tolist() == [0, 1, 0, 1, 0, 1]
        owners = np.array(found.client_names)[np.r_[found.train.client, found.test.client]]
        assert "".join(name[0] for name in owners) == "nneeenen"


def test_one_file_of_plain_bytes_gives_up_a_fifth(tmp_path):
    kinds = ["cat", "dog"] * 5
    path = write(tmp_path / "a.parquet", range(10), None, "jpg", False, label=None, kind=kinds)
    found = data.load(path, target="kind")
    assert found.class_names == ("cat", "dog") and len(found.test.y) == 2
    assert found.train.y.tolist() == [level % 2 for level in levels(found.train)]


def test_text_that_is_stored_as_bytes_stays_a_table(tmp_path):
    table = pa.table({"colour": [b"red", b"blue", b"green"] * 8, "label": ["a", "b"] * 12})
    pq.write_table(table, tmp_path / "a.parquet")
    assert data.load(tmp_path / "a.parquet", target="label").inputs == "table"


@pytest.mark.parametrize("names", [NAMES, None])
@pytest.mark.parametrize("hidden", [[-1, -1], [None, None], None])
def test_a_test_split_without_labels_gives_way_to_validation(names, hidden, tmp_path):
    write(tmp_path / "train.parquet", range(4), names)
    write(tmp_path / "test.parquet", [4, 5], names, label=hidden)
    write(tmp_path / "validation.parquet", [6, 7], names)
    found = data.load(tmp_path)
    assert levels(found.test) == [6, 7] and found.num_classes == 2


def test_minus_one_is_no_label_only_among_listed_classes(tmp_path):
    for folder, names in ("listed", NAMES), ("signs", None):
        write(tmp_path / folder / "train.parquet", range(5), names, label=[0, -1, 1, None, 1])
        write(tmp_path / folder / "test.parquet", [5, 6], names, label=[-1, 1])
    listed, signs = data.load(tmp_path / "listed"), data.load(tmp_path / "signs")
    assert levels(listed.train) == listed.train.row.tolist() == [0, 2, 4]
    assert levels(listed.test) == [6]
    assert signs.class_names == ("-1", "0", "1") and levels(signs.test) == [5, 6]


def test_numbers_and_flags_are_targets_too(tmp_path):
    ages, flags = [0.5 + i for i in range(30)], {"hat": [True, False] * 15, "tie": [True] * 30}
    path = write(tmp_path / "a.parquet", range(30), age=ages, **flags)
    found = data.load(path, target="age")
    assert found.labels == "numbers"
    assert found.train.y[:, 0].tolist() == [level + 0.5 for level in levels(found.train)]
    found = data.load(path, target="hat,tie")
    assert (found.labels, found.class_names) == ("flags", ("hat", "tie"))


def test_mixed_sizes_and_modes_decode_as_class_folders_do(tmp_path):
    cells = [png(9, (6, 4)), png(80, (8, 8), "RGBA"), png(160, (3, 5), "P"), png(255, (4, 4), "1")]
    red = io.BytesIO()
    Image.new("RGB", (9, 7), (200, 10, 10)).save(red, "jpeg")
    cells.append(red.getvalue())
    for split in "train", "test":
        write(tmp_path / "hub" / f"{split}.parquet", cells, label=[0, 0, 0, 1, 1])
        for i, cell in enumerate(cells):
            folder = tmp_path / "folders" / split / str(i // 3)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{i}.png").write_bytes(cell)
    ours, theirs = (data.load(tmp_path / name, resize=4) for name in ("hub", "folders"))
    assert data.fingerprint(ours) == data.fingerprint(theirs)
    with pytest.raises(InputError, match=r"row 2 of .* is 8x8 .* set data.resize"):
        data.load(tmp_path / "hub")


def test_the_encoded_images_are_never_all_in_memory(tmp_path, monkeypatch):
    padding = np.random.default_rng(0).bytes(2**15)  # Decoders ignore what follows a PNG.
    cells = [png(i % 256) + padding + bytes([i // 256]) for i in range(512)]
    table = pa.table({"image": cells, "label": [0, 1] * 256})
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, write_batch_size=8, compression="none")
    del table
    before, held, decode = pa.total_allocated_bytes(), [], images._decode
    monkeypatch.setattr(
        images, "_decode", lambda p: held.append(pa.total_allocated_bytes()) or decode(p)
    )
    data.load(path)
    assert max(held) - before < path.stat().st_size / 2
    held.clear()
    data.load(path)
    assert not held  # They come from the cache.


def test_the_limit_on_size_holds(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", [png(0, (100, 100))] * 4)
    monkeypatch.setattr(limits, "MAX_BYTES", 39_999)
    with pytest.raises(InputError, match="in memory; the limit"):
        data.load(path)


def test_other_files_are_scored_by_the_names_of_their_classes(tmp_path):
    path = tmp_path / "new.parquet"
    write(path, [1, 2], {"kind": ["ant", "zebra"]}, kind=[0, 1], label=[7, 8])
    form = new_examples.Form("pixels", (4, 4, 1), "uint8", ("zebra", "ant"), None)
    split = new_examples.read(str(path), form, labels="classes", target="kind", resize=0)
    assert split.y.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a/train": {}, "b/train": {}}, {}, "several folders: a, b"),
        ({"train/train": {}, "train/test": {}}, {}, "named after different splits"),
        ({"train-0-of-1": {}, "train-0-of-1 (1)": {}}, {}, "has 2 files of 1"),
        ({"test": {}, "val": {}}, {}, "no file or folder named train"),
        ({"train": {"label": [-1] * 4}}, {}, "No row of .* has a label"),
        ({"train": {"label": [0, 1, 2, 0]}}, {}, "Row 3 of .* has 2 .* 0 to 1"),
        ({"train": {}, "test": {"names": {"label": ["ant", "zebra"]}}}, {}, "lists other classes"),
        ({"train": {"label": None}}, {}, "Set data.target"),
        ({"train": {}}, {"target": "lable"}, "Did you mean 'label'"),
        ({"train": {}}, {"target": "image"}, "one name or number in each row"),
        ({"train": {}}, {"labels": "numbers"}, "has a class for each example"),
        ({"train": {}}, {"group": "label"}, "data.group is for tables only"),
        ({"train": {"site": [0, 1, None, 0]}}, {"client_feature": "site"}, "Row 3 .* a client"),
        ({"train": {"levels": [0, 1, b"junk", 3]}}, {}, r"image row 3 of .*identify image file\)"),
        ({"train": {"levels": [0, None, 2, 3]}}, {}, "Row 2 of .* has no bytes"),
        ({"train": {"image": "a", "b": [png(0)] * 4}}, {}, "several columns of images: a, b"),
        ({"train": {}, "test": b"PAR1"}, {}, "test.parquet is truncated"),
        ({"data/train": b"version https://git-lfs.github.com/spec/v1"}, {}, "git lfs pull"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(files, options, message, tmp_path):
    for name, content in files.items():
        path = tmp_path / f"{name}.parquet"
        if isinstance(content, bytes):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        else:
            write(path, **{"levels": range(4)} | content)
    with pytest.raises(InputError, match=message):
        data.load(tmp_path, **options)


def test_an_unseen_clients_images_and_labels_change_nothing_of_the_others(tmp_path):
    def loaded(name, theirs, labels):
        columns = {"label": [i % 2 for i in range(30)] + labels, "site": [0] * 30 + [1] * 10}
        path = write(tmp_path / f"{name}.parquet", [*range(30), *theirs], **columns)
        return data.load(str(path), client_feature="site", unseen="east")

    first = loaded("a", range(100, 110), [0, 1] * 5)
    second = loaded("b", range(200, 210), [0] * 9 + [1])
    assert sorted(levels(first.train) + levels(first.test)) == list(range(30))
    assert (levels(first.train), levels(first.test)) == (levels(second.train), levels(second.test))
    assert sorted(levels(second.unseen.examples)) == list(range(200, 210))
