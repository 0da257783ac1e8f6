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
