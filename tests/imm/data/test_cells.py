import pandas as pd
import pytest

from imm.data.cells import numbers, read_labelled
from imm.errors import ImmError

PLAIN = "a,b,label\n1.5,-2,cat\n0.25,1200,NA\n"
SEMICOLONS = PLAIN.replace(",", ";").replace(".", ",")


def read(path, ignore=()):
    features, labels = read_labelled(path, "label", ignore)
    return numbers(features, path).tolist(), labels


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
        '"a";"b, c";"label"\n"1,5";"-2";"cat"\n"0,25";"1200";"NA"\n',
        'a,"b\n(mm)",label\n1.5,-2,cat\n0.25,1200,NA',
        "label,a,b\ncat,1.5,-2\nNA,2.5e-1,1200\n",
    ],
)
def test_ordinary_tables(tmp_path, text):
    path = tmp_path / "it's [1]*?.csv"
    path.write_bytes(text.encode())
    assert read(path) == ([[1.5, -2], [0.25, 1200]], ["cat", "NA"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "\n1,,cat\n", "row 5, column 'b': the value is missing"),
        ("Title\n\n" + PLAIN + "x,1,cat\n", "row 6, column 'a': 'x' is not a number"),
        (PLAIN + "inf,1,cat\n", "row 4, column 'a'"),
        (PLAIN + "1,2\n", "row 4: the label is missing"),
        (PLAIN + "# comment\n", "row 4: the label is missing"),
        (PLAIN + "1,2,cat,4\n", "row 4: a value has no column name"),
        ("a,label\n1,x,3,4,5\n", "row 2: a value has no column name"),
        (PLAIN + "1,2,cat\n" * 99 + "1,2,cat,,5\n", "line 103"),
        (PLAIN + '1,2,"cat\n3,4,dog"\n', "row 4: the label runs over"),
        (PLAIN + '1,2,"cat\n', "EOF inside string"),
        (PLAIN + '1,"1,200",cat\n', "'1,200' is not a number"),
        (SEMICOLONS.replace("1200", "1.200"), "'1.200' is not a number"),
        ("1,2,cat\n" + PLAIN, "row 1: there is data above the header"),
        (",a,label\n0,1,cat\n", "'unnamed 1'"),
        ("a,label,Label\n1,x,y\n", "more than one column"),
        ("a,b\n1,2\n", "no column 'label'. It has: a, b"),
        ("a,label\n", "no rows"),
        ("label\nx\n", "no feature"),
        ("", "no column 'label'"),
        (PLAIN + "1,2,café\n", "not UTF-8"),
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
