"""CSV files, as spreadsheets and scripts write them."""

import numpy as np
import pytest

import nnc

CLEAN = "1.5,-2,0.25\n1234.5,5,6e-3\n"
VALUES = [[1.5, -2, 0.25], [1234.5, 5, 6e-3]]
GERMAN = "Größe;b;c\r\n1,5;-2;0,25\r\n1.234,5;5;6,00E-03\r\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(data, shape=("n", "m"), dtype="float64", columns=None):
        (tmp_path / "t.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        graph = nnc.Graph()
        graph.input("x", shape, dtype)
        graph.preprocess("x", columns=columns)
        found = nnc.read_input(graph, "x", "t.csv")
        assert found.dtype == graph["x"].dtype.numpy
        return found.tolist()

    return read


FORMS = {
    "clean": CLEAN,
    "no last newline": CLEAN.strip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{GERMAN}".encode("utf-16-be"),
    "code page": GERMAN.encode("cp1252"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": '"1,5",-2,"0,25"\n"1234,5",5,"0,006"\n',
    "thousands": '1.5,-2,0.25\n"1,234.50",5,0.006\n',
    "french thousands": "1,5;\N{MINUS SIGN}2;0,25\n1\u202f234,5;5;0,006\n",
    "swiss thousands": "1.5;-2;0.25\n1'234.5;5;0.006\n",
    "sep": f"sep=:\r\n{CLEAN.replace(',', ':')}".encode("utf-8-sig"),
    "header": f'a,"b, or\nc",d\n{CLEAN}',
    "quotes and blanks": '"1.5", "-2", 0.25 \n 1234.5 ,"5",6e-3\n',
    "blank lines": "\n1.5,-2,0.25\n\n1234.5,5,6e-3\n,,\n \n\n",
    "quoted blank lines": '""\n1.5,-2,0.25\n""\n1234.5,5,6e-3\n',
    "margins": ",,,,\n,1.5,-2,0.25,\n,1234.5,5,6e-3,\n",
    "titles": f"Run 7, of May\nExported;2026-05-01\n\n{GERMAN}",
    "padded title": f"Results,,\n{CLEAN}",
    "dated title": f"Exported,2026-05-01,\n{CLEAN}",
    "numbered title": f"Run,7,\n,,\n{CLEAN}",
    "underlined title": f"Results\n=======\n\n{CLEAN}",
    "signs as names": f"#,?,unknown mass\n{CLEAN}",
    "savetxt": "# a b c\n1.5e+00 -2.0e+00 2.5e-01\n1.2345e+03  5 6e-3\n",
    "savetxt with commas": f"# made today\n# a,b,c\n{CLEAN}",
    "pandas": ",0,1,2\n0,1.5,-2,0.25\n1,1234.5,5,6e-3\n",
    "r": '"","a","b","c"\n"one",1.5,-2,0.25\n"two",1234.5,5,6e-3\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(read, form):
    assert read(FORMS[form]) == VALUES


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,234;0,5", [1.234, 0.5]),
        ("1,234;0.5", [1234, 0.5]),
        ("1.234;0,5", [1234, 0.5]),
        ("1.234;0.125", [1.234, 0.125]),
        ("1.234;1.234.567", [1234, 1234567]),
        ("1.234,5.678", [1.234, 5.678]),
        ("1.234e1;2", [12.34, 2]),
        ("TRUE,false,-Inf", [1, 0, -np.inf]),
    ],
)
def test_a_number_is_read_by_the_marks_of_its_file(read, text, values):
    assert read(text) == [values]


def test_integers_are_exact(read):
    assert read(f"{2**63 - 1},1.0,1e3\n{2**53 + 1},-0,7", dtype="int64") == [
        [2**63 - 1, 1, 1000],
        [2**53 + 1, 0, 7],
    ]


@pytest.mark.parametrize(
    ("text", "shape", "values"),
    [
        ("1\n2", ("n",), [1, 2]),
        ("1,2", (2,), [1, 2]),
        ("1\n2", ("n", 1), [[1], [2]]),
        ("sep=;\n1,5\n2,5", ("n",), [1.5, 2.5]),
        ("7", (), 7),
        ("1,2,3,4", ("n", 1, 2, 2), [[[[1, 2], [3, 4]]]]),
        ("1,2\n3,4", ("n", 1, 2, 2), [[[[1, 2], [3, 4]]]]),
        ("1,2\n3,4", (1, "h", "w"), [[[1, 2], [3, 4]]]),
        ("a,b\n1,2", (2,), [1, 2]),
        ("y,x\n1,2\n3,4", ("n",), [2, 4]),
        ("2024,X\n1,2\n3,4", ("n",), [2, 4]),
        ("y,x\n1,2\n3,4", ("n", 2), [[1, 2], [3, 4]]),
    ],
)
def test_a_table_takes_its_inputs_shape(read, text, shape, values):
    assert read(text, shape) == values


def test_columns_are_chosen_by_name(read):
    text = "id;größe;note;b\nA-1;1,5;;2\nA-2;3;v1.5, late;4\n"
    assert read(text, columns=["b", "größe"]) == [[2, 1.5], [4, 3]]
    assert read(text, columns={"except": ["id", "note", "absent"]}) == [[1.5, 2], [3, 4]]
    assert read("A,B,b\n1,2,3", columns=["a", "b"]) == [[1, 3]]
    assert read("LAND,2024\nPeru,2", columns={"except": "land"}) == [[2]]
    assert read("land,2023,2024\nPeru,1,2", columns=["2024"]) == [[2]]


@pytest.mark.parametrize("title", ["", "Results,,\n", "Results\n\n"])
@pytest.mark.parametrize("row", ["_,2,", "_,_,_", "_,_,", "_,,", ",_,", "_,2", "_", "_,2,3"])
@pytest.mark.parametrize(
    "mark", ["?", "-", "--", ".", "*", "None", "missing", "<NA>", "NaT", "n.a.", "\\N", "NA"]
)
def test_a_first_row_with_missing_values_is_refused_like_any_other(read, mark, row, title):
    with pytest.raises(nnc.FileError):
        read(f"{title}{row.replace('_', mark)}\n1,2,3\n4,5,6\n7,8,9\n")


def test_a_first_row_of_numbers_is_never_a_header(read):
    assert read("1_000,2_000\n3,4") == [[1000, 2000], [3, 4]]
    assert read("1e\N{MINUS SIGN}1\n3") == [[0.1], [3]]


@pytest.mark.parametrize(
    ("data", "unwanted", "message"),
    [
        ("a,label\n1,2", "lable", "no column 'lable' to leave out, and 'label' is read"),
        ("a,Labels\n1,2", "LABEL", "no column 'LABEL' to leave out, and 'Labels' is read"),
        ("a,äö\n1,2".encode("cp1252"), "äö", "no column 'äö' to leave out"),
        ("1,2", "label", "no header to find label in, so every column is read"),
    ],
)
def test_a_column_that_may_have_been_unwanted_is_read_with_a_warning(read, data, unwanted, message):
    with pytest.warns(UserWarning, match=f"^t.csv:1:1: input 'x': there is {message}"):
        assert read(data, columns={"except": unwanted}) == [[1, 2]]


@pytest.mark.filterwarnings("error")
def test_new_data_may_lack_the_label(read):
    assert read("a,b\n1,2", columns={"except": "label"}) == [[1, 2]]
    assert read("1,2", ("n", 2), columns={"except": "label"}) == [[1, 2]]
    assert read("a,label\n1,2", columns={"except": ["label", "labels"]}) == [[1]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "1:1: the file is empty"),
        ("a,b\n", {}, "1:1: there are no numbers"),
        ("1;2\n3;1,234", {}, "2:2: '1,234' may have a decimal comma .* write 1.2340 or 1234"),
        ("1.234;2", {}, "1:1: '1.234' may have a decimal point"),
        ("1,5;2\n3;2.5", {}, "2:2: '2.5' has another decimal mark than line 1"),
        ("1,5\n2,5", {"shape": ("n",)}, "1:1: a table of 2 by 2 .* decimal mark"),
        ("value\n1,5\n2,5", {}, "2:2: 2 cells, but line 1 has 1; .* decimal mark"),
        ("1,2\n3,4,5", {}, "2:3: 3 cells"),
        ("1,2,3\n4,5", {}, "2:3: '' is empty"),
        ("1,2\n3,4,5\n6,7,8", {}, "2:3: 3 cells"),
        ("1,o\n3,4", {}, "1:2: 'o' is not a number"),
        ("#N/A,n/a\n3,4", {}, "1:1: '#N/A' is not a number"),
        ("?,2,\n1,2,3\n4,5,6", {}, "1:1: '\\?' is not a number"),
        ("x,2,3\n1,2,3", {}, "1:1: 'x' is not a number"),
        ('""\n1\n3', {}, "1:1: '\"\"' is not a number"),
        ("lost,2,\n1,2,3\n4,5,6", {}, "1:1: 'lost' is not a number"),
        ('x\n1\n""\n3', {}, "3:1: '\"\"' is not a number"),
        (",1\n" * 30 + "2,3", {}, "31:1: this column is empty in line 1"),
        ("5%\n6", {}, "1:1: '5%' is not a number"),
        ('"a\nb",c\n1,2\nTotal,2', {}, "4:1: 'Total' is not a number"),
        ('a,b\n1,"x\n2,y\n', {"columns": "a"}, "2:1: a quote is left open"),
        ("1,2\n3,0.5", {"dtype": "int32"}, "2:2: int32 cannot hold '0.5'"),
        ("1,2\n\n300,4", {"dtype": "uint8"}, "3:1: uint8 cannot hold 300"),
        (f"{2**63}", {"dtype": "int64"}, "1:1: int64 cannot hold"),
        ("1,1e300", {"dtype": "float32"}, "1:2: float32 cannot hold 1e.300"),
        ("width,b\n1,2", {"columns": "widht"}, "1:1: .*did you mean 'width'"),
        ("id,a\nu,1\nv,2\nTotal,3", {"columns": "a"}, "4:1: a last row called 'Total'"),
        ("a,b\n1,2\n3,4", {"shape": ("n",)}, "1:1: there is no column 'x'"),
        ("id,a\nu,1\nv,2\nw,3,5", {"columns": "a"}, "4:3: 3 cells, but line 1 has 2"),
        ("a,a\n1,2", {"columns": "a"}, "1:1: 2 columns are called 'a'"),
        ("```csv\na,b\n1,2\n3,4\n5,6\n```", {}, "6:1: remove the Markdown fence"),
        ("1,2", {"columns": "a"}, "1:1: expected a header"),
        ("a\n1", {"columns": {"except": "a"}}, "1:1: no column is left"),
        (GERMAN.encode("cp1252"), {"columns": "Größe"}, "1:1: .*save the file as UTF-8"),
        ("a,b,c\n1,2,3", {"shape": ("n", 2)}, r"1:1: .* shape \[n, 2\]; the input's `columns`"),
        ("version https://git-lfs.github.com/spec/v1\n", {}, " this is a Git LFS pointer"),
    ],
)
def test_a_refusal_gives_the_place_and_the_cause(read, text, options, message):
    with pytest.raises(nnc.Error, match=f"^t.csv:{message}"):
        read(text, **options)
