"""A table as people save it gives the same arrays as the clean file, or a message."""

import bz2
import gzip
import io
import lzma
import zipfile

import openpyxl
import pandas as pd
import pytest

from normfed import data
from normfed.data import limits
from normfed.data.tables import formats
from normfed.errors import InputError

CLEAN = """\
home_town,age,dose,pain,ill
Zürich,61,1.5,none,yes
Zürich,45,,sharp,no
Zürich,52,-0.25,dull,no
Zürich,70,2.125,,yes
Zürich,38,3,sharp,no
Oslo,,10.5,dull,yes
Oslo,66,4.75,none,no
Oslo,59,,sharp,yes
Oslo,41,0.5,dull,no
Oslo,73,6,none,yes
"""
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pd.read_csv(io.StringIO(CLEAN))


def load(folder, content, name="table.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return data.load(folder / name, **{"target": "ill", "client_feature": "home_town"} | options)


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def with_row_moved(content, old, new):
    archive = zipfile.ZipFile(io.BytesIO(content))
    members = {name: archive.read(name) for name in archive.namelist()}
    return zipped(
        **{n: c.replace(b'<row r="%d"' % old, b'<row r="%d"' % new) for n, c in members.items()}
    )


ROWS = [list(FRAME), *FRAME.astype(object).where(FRAME.notna(), None).to_numpy().tolist()]
SAME = {
    "semicolons.csv": CLEAN.replace(",", ";"),
    "decimal commas.csv": GERMAN,
    "quoted decimal commas.csv": FRAME.to_csv(index=False, decimal=","),
    "german excel.csv": ("Patienten, 2024;;;;\n" + GERMAN).replace("\n", "\r\n").encode("cp1252"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "bars.txt": CLEAN.replace(",", "|"),
    "byte-order mark.csv": CLEAN.encode("utf-8-sig"),
    "unicode text.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "separate accents.csv": CLEAN.replace("ü", "u\u0308", 1),
    "windows.csv": CLEAN.replace("\n", "\r\n"),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "no last line end.CSV": CLEAN.strip(),
    "title.csv": "Patients\n\n" + CLEAN,
    "title like the target.csv": "Ill,,,,\nExported,2024-01-01,,,\n" + CLEAN,
    "group names.csv": "who,,what,,result\n" + CLEAN,
    "separator line.csv": "sep=;\n" + GERMAN,
    "empty rows.csv": "\n" + CLEAN.replace("\nOslo", "\n\n,,,,\n  \nOslo") + "\n\n",
    "notes.csv": CLEAN + "Total,505,28.1,,5\n\nSource: a registry\n",
    "joined files.csv": CLEAN.replace("\nOslo", f"\n{HEADER}\nOslo", 1),
    "names.csv": " Home Town ,AGE,Dose ,Pain,ILL\n" + BODY,
    "spaces.csv": CLEAN.replace(",", ", "),
    "letter case.csv": CLEAN.replace("sharp", "Sharp ", 1).replace("yes", "YES", 1),
    "quotes.csv": FRAME.to_csv(index=False, quoting=1),
    "row numbers.csv": FRAME.to_csv(),
    "column order.csv": FRAME[FRAME.columns[::-1]].to_csv(index=False),
    "last separator.csv": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "short rows.csv": "".join(
        line.rstrip(",") + "\n"
        for line in FRAME[["ill", "home_town", "age", "dose", "pain"]].to_csv(index=False).split()
    ),
    **{f"gap {i}.csv": CLEAN.replace(",,", f",{g},") for i, g in enumerate(["?", "NA", "#N/A"])},
    "dash.csv": CLEAN.replace(",,sharp", ",-,sharp"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "unpacked.csv.gz": CLEAN,
    "packed.csv.bz2": bz2.compress(CLEAN.encode()),
    "packed.csv.xz": lzma.compress(CLEAN.encode()),
    "packed.zip": zipped(table=CLEAN),
    "plain.parquet": FRAME.to_parquet(),
    "typed.parquet": FRAME.astype({"pain": "category", "dose": "f4"})
    .set_axis([*"abcdefghij"])
    .to_parquet(),
    "plain.xlsx": workbook(data=ROWS),
    "report.xlsx": workbook(about=[["Notes"]], data=[["Title"], [], *([None, *r] for r in ROWS)]),
    "differences.parquet": FRAME.to_parquet(
        use_dictionary=False, column_encoding=dict.fromkeys(["pain", "ill"], "DELTA_BYTE_ARRAY")
    ),
    "quickly packed.csv.bz2": bz2.compress(CLEAN.encode(), 1),
    "codebook.xlsx": workbook(about=[["name", "is"], *([n, "a column"] for n in FRAME)], data=ROWS),
    "wide codebook.xlsx": workbook(about=[ROWS[0], ["a column"] * 5], data=ROWS),
    "wide digits.xlsx": workbook(data=[["\uff161" if c == 61 else c for c in r] for r in ROWS]),
    "arabic digits.csv": CLEAN.replace("61", "\u0666\u0661"),
    "wide digits.csv": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "far cells.xlsx": workbook(
        data=[{1: r[0], 9: r[1], 99: r[2], 999: r[3], 16384: r[4]} for r in ROWS]
    ),
    "text cells.xlsx": workbook(data=[line.split(";") for line in GERMAN.splitlines()]),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(tmp_path_factory.mktemp("clean"), CLEAN)


def test_the_clean_file(clean):
    age, dose, pain = clean.encoding["columns"]
    doses = [x[1 + age["flags_gaps"]] for x in (*clean.train.x, *clean.test.x)]
    assert sorted(doses) == sorted([1.5, -0.25, 2.125, 3, 10.5, 4.75, 0.5, 6, *[dose["fill"]] * 2])
    assert pain["categories"] == ["dull", "none", "sharp"]
    assert (len(clean.train.y), clean.client_names) == (8, ("Oslo", "Zürich"))


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(tmp_path, clean, name):
    dataset = load(tmp_path, SAME[name], name)
    assert data.fingerprint(dataset) == data.fingerprint(clean)
    assert (dataset.class_names, dataset.client_names) == (clean.class_names, clean.client_names)


@pytest.mark.parametrize("town", ["Łódź", "東京", "Αθήνα", "\u22125°", "Ã¼"])
def test_valid_utf_8_is_never_taken_for_windows_text(tmp_path, caplog, town):
    assert town in load(tmp_path, CLEAN.replace("Zürich", town)).client_names
    assert "not UTF-8" not in caplog.text
    load(tmp_path, CLEAN.encode("cp1252"))
    assert "not UTF-8" in caplog.text


@pytest.mark.parametrize(
    "name", ["german excel.csv", "title.csv", "row numbers.csv", "report.xlsx"]
)
def test_a_mistyped_column_gets_the_list_of_columns(tmp_path, name):
    with pytest.raises(InputError, match=r"columns are: home_town, age, dose, pain, ill\."):
        load(tmp_path, SAME[name], name, target="sick", client_feature="")


REFUSED = {
    "is empty": "",
    "no rows below a header": HEADER,
    "looks like data.*Add a header": "63,1,1,2.3,no\n67,1,4,1.5,yes\n",
    "two columns named 'age'": CLEAN.replace("dose", "age"),
    "Row 2 .* 'yes' in a column without a name": CLEAN.replace("1.5", "1,5"),
    "Line 4 .* has a quote": CLEAN.replace("dull", '"dull', 1),
    "Row 2 has '1.250'.*group thousands": "home_town;a;ill\n" + "x;1.250;no\nx;950;yes\n" * 3,
    "NUL bytes": CLEAN.replace("none", "none\0"),
    "truncated, damaged": gzip.compress(CLEAN.encode())[:-20],
    "truncated, damaged or": FRAME.to_parquet()[:-20],
    "truncated, damaged or not": workbook(data=ROWS)[:-200],
    "checksum": FRAME.to_parquet(compression=None, write_page_checksum=True).replace(
        b"dull", b"full", 1
    ),
    "Save it as a plain .xlsx": b"\xd0\xcf\x11\xe0" + bytes(100),
    "archive of a, b, not one table": zipped(a=CLEAN, b=CLEAN),
    "The sheets a, b": workbook(a=ROWS, b=ROWS),
    "a cell in row 99,999,999,999": with_row_moved(workbook(a=ROWS), 11, 99_999_999_999),
    "Row 2 has '10²' in the column 'age'": workbook(
        a=[["10²" if c == 61 else c for c in r] for r in ROWS]
    ),
    "lists or records: scan": FRAME.assign(scan=[[1]] * 10).to_parquet(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_named(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, REFUSED[cause])


LONG = CLEAN + ("Oslo,1,1," + "a" * 1000 + ",no\n") * 200
TOO_LARGE = {
    "text": lambda: LONG,
    "gzip": lambda: gzip.compress(LONG.encode()),
    "bzip2": lambda: bz2.compress(LONG.encode()),
    "differences in Parquet": lambda: pd.read_csv(io.StringIO(LONG)).to_parquet(
        use_dictionary=False, column_encoding={"pain": "DELTA_BYTE_ARRAY"}
    ),
    "zip": lambda: zipped(table=LONG),
    "repeated strings in Parquet": lambda: pd.read_csv(io.StringIO(LONG)).to_parquet(),
    "repeated strings in Excel": lambda: workbook(a=[r.split(",") for r in LONG.splitlines()]),
    "rows in Parquet": lambda: pd.DataFrame({"ill": [True] * 10**5}).to_parquet(),
    "one wide row": lambda: CLEAN + BODY * 20 + "," * 5000,
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_the_size_limit_holds_for_what_a_file_unpacks_to(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    load(tmp_path, CLEAN)
    with pytest.raises(InputError, match="the limit"):
        load(tmp_path, TOO_LARGE[name]())


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress])
def test_a_file_far_past_the_limit_is_refused_from_its_start(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**30)
    monkeypatch.setattr(formats, "_PART", 2**20)
    # Unpacking as far as the limit would meet the damage.
    part = pack(b"1,2\n" * 2**18)
    with pytest.raises(InputError, match="the limit"):
        load(tmp_path, part * 20 + part[:12] + bytes(len(part) * 1000))


def test_a_codebook_is_passed_over_when_only_the_target_is_named(tmp_path, clean):
    dataset = load(tmp_path, SAME["codebook.xlsx"], "a.xlsx", client_feature="")
    assert len(dataset.train.y) + len(dataset.test.y) == 10
