import pandas as pd
import pytest

from imm.data.options import ReadOptions
from imm.data.rows import TableRows
from imm.data.sources import read_path
from imm.data.tables.files import read_frame, split_labels
from imm.data.tables.plain import numbers
from imm.errors import ImmError

PLAIN = "a,b,label\n1.5,-2,cat\n0.25,1200,None\n"
SEMICOLONS = PLAIN.replace(",", ";").replace(".", ",")


def read(path, ignore=()):
    reading = ReadOptions(ignore=ignore)
    features, labels = split_labels(read_frame(path, ["label"]), reading, path)
    return numbers(TableRows(features, reading, path).frame, path).tolist(), labels


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        SEMICOLONS,
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", "|"),
        PLAIN.replace(",", " , "),
        PLAIN.replace("label", "LABEL"),
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n", 2),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "\n\n,,\n  \n"),
        PLAIN.replace("\n", ",,\n"),
        "Label\n" + PLAIN,
        "Pets,,\n,,\n" + PLAIN,
        "Pets, spring, 2024, all, of, them\n\n" + SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        '"a";"b, c";"label"\n"1,5";"-2";"cat"\n"0,25";"1200";"None"\n',
        'a,"b\n(mm)",label\n1.5,-2,cat\n0.25,1200,None',
        PLAIN.replace("1200", '"$1,200"'),
        SEMICOLONS.replace("1200", "1.200"),
        PLAIN.replace("cat\n", "cat\na,b,label\n"),
        "label,a,b\ncat,1.5,-2\nNone,2.5e-1,1200\n",
    ],
)
def test_ordinary_tables(tmp_path, text):
    path = tmp_path / "it's [1]*?.csv"
    path.write_bytes(text.encode())
    assert read(path) == ([[1.5, -2], [0.25, 1200]], ["cat", "None"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "\n1,,cat\n", "row 5, column 'b': the value is missing"),
        ("Title\n\n" + PLAIN + "x,1,cat\n", "row 6, column 'a': the value is not a number"),
        (PLAIN + "inf,1,cat\n", "row 4, column 'a'"),
        (PLAIN + "1,2\n", "row 4: the label is missing"),
        (PLAIN + "# comment\n", "row 4: the label is missing"),
        (PLAIN + "1,2,cat,4\n", "row 4: a value has no column name"),
        ("a,label\n1,x,3,4,5\n", "row 2: a value has no column name"),
        (PLAIN + "1,2,cat\n" * 99 + "1,2,cat,,5\n", "line 103"),
        (PLAIN + '1,2,"cat\n3,4,dog"\n', "row 4: the label runs over"),
        (PLAIN + '1,2,"cat\n', "EOF inside string"),
        ("a;label\n1,200;cat\n", "row 2, column 'a': the value is not a number"),
        (PLAIN + "1,2,#N/A\n", "row 4: the label is missing"),
        (PLAIN + "1,2,NULL\n", "row 4: the label is missing"),
        ('a,notes,label\n1,"5 inch,x\n2,,y\n3,,x\n4,7 inch",y\n5,,x\n', "row 2: .* stray quote"),
        ("\0" * 100, "is damaged"),
        (PLAIN + "\0" * 100, "is damaged"),
        ("1,2,cat\n" + PLAIN, "row 1: there is data above the header"),
        ("a,label,Label\n1,x,y\n", "more than one column"),
        ("a,b\n1,2\n", "no column 'label'"),
        ("a,label\n", "no rows"),
        ("label\nx\n", "no feature"),
        ("", "no column 'label'"),
    ],
)
def test_bad_tables_are_named(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text, encoding="latin-1")
    with pytest.raises(ImmError, match=rf"t\.csv.*{message}"):
        read(tmp_path / "t.csv")


def test_parquet_and_csv_agree(tmp_path):
    frame = pd.DataFrame({"ID": ["p", "q"], "a": [0.5, 2], "b": [True, False], "label": [1.0, 2.0]})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv", index=False)
    expected = [[0.5, 1], [2, 0]], ["1", "2"]
    assert read(tmp_path / "t.parquet", ["id"]) == read(tmp_path / "t.csv", ["id"]) == expected
    frame.assign(a=[1, None]).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(ImmError, match="row 2, column 'a': the value is missing"):
        read(tmp_path / "t.parquet", ["id"])
    with pytest.raises(ImmError, match="t.pq cannot be read"):
        read((tmp_path / "t.csv").rename(tmp_path / "t.pq"))


FRAME = pd.DataFrame({"größe": [0.5, 2], "b": [True, False], "label": ["café", "01"]})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.xlsx", lambda path: FRAME.to_excel(path, index=False, startrow=2)),
        ("t.jsonl", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("t.jsonl.gz", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        *((f"t.csv.{end}", lambda path: FRAME.to_csv(path, index=False)) for end in ("gz", "bz2", "xz", "zip")),
        ("t.csv", lambda path: FRAME.to_csv(path, index=False, encoding="cp1252", sep=";", decimal=",")),
        ("t.txt", lambda path: FRAME.to_csv(path, index=False, encoding="utf-16", sep="\t")),
    ],
)
def test_each_format_gives_the_same_rows(tmp_path, name, write):
    FRAME.to_csv(tmp_path / "plain.csv", index=False)
    write(tmp_path / name)
    source, plain = read_path(tmp_path / name), read_path(tmp_path / "plain.csv")
    assert source.classes == ("01", "café")
    assert source.train.items.hashes().tolist() == plain.train.items.hashes().tolist()


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.xlsx", "t.jsonl", "t.parquet", "t.zip"])
def test_no_message_holds_a_cell(tmp_path, name):
    (tmp_path / name).write_text("Jones,98765,sick\nSmith,12345,well\n")
    with pytest.raises(ImmError) as refusal:
        read_path(tmp_path / name)
    assert not any(cell in str(refusal.value) for cell in ("Jones", "98765", "sick"))


def test_a_declared_class_may_look_missing_and_a_text_may_have_lines(tmp_path):
    (tmp_path / "t.csv").write_text('text,label\n"Hello,\nmy card, the red one,\nis lost",NULL\nThanks,other\n')
    assert read_path(tmp_path / "t.csv", ReadOptions(classes=["NULL"])).classes == ("NULL", "other")


def test_other_sheets_are_never_dropped_unseen(tmp_path):
    def write(**sheets):
        with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
            for name, frame in sheets.items():
                frame.to_excel(book, sheet_name=name, index=False)
        return tmp_path / "t.xlsx"

    book = write(blank=pd.DataFrame(), rows=FRAME, more=FRAME.set_axis(list("xyz"), axis=1)[["x", "z"]])
    assert read_path(book).files.unread == (f"{book} (sheet more)",)
    with pytest.raises(ImmError, match="two sheets, 'one' and 'two'"):
        read_path(write(one=FRAME, two=FRAME))
