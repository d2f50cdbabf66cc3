"""Every row of a file is read, or set aside with its location."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from compression import zstd

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corrsteer.data import readers
from corrsteer.data.columns import Columns
from corrsteer.data.quoting import split_records
from corrsteer.data.readers import read_file
from corrsteer.data.row_errors import NUMBER, REASON
from corrsteer.errors import InputError

NAMES = ["text", "topic"]
ROWS = [[f"request {number}", ("sales", "help")[number % 2]] for number in range(12)]
FRAME = pd.DataFrame([["Zoë’s €5", "007"], ["2024-01-02", "NA"], *ROWS], columns=NAMES)  # noqa: RUF001


@pytest.fixture
def read_rows(tmp_path):
    """Return a function from content to the usable rows, and the reason for each other line."""

    def read_content(content, name="rows.csv", header=(), names=NAMES):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = read_file(path, Columns(names), header)
        is_usable = table[REASON] == ""
        reasons = dict(table[~is_usable][[NUMBER, REASON]].to_numpy())
        return table[is_usable][names].to_numpy().tolist(), reasons

    return read_content


def join_rows(rows, separator):
    return "".join(separator.join(row) + "\n" for row in rows)


def zip_files(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["é", "ñu", "Øl på bål", "£5 • “ok”", "Größe", "œuf à 2€"])
def test_short_western_text_is_decoded(read_rows, encoding, text):
    content = "\ufeff" * (encoding == "utf-16-be") + f"text\ttopic\r\n{text}\ta\r\n"
    assert read_rows(content.encode(encoding), "rows.txt") == ([[text, "a"]], {})


@pytest.mark.parametrize("text", ["Ã©", "日本語", "<?xml encoding='koi8-r'?> é", "+AGE-"])
def test_valid_utf8_is_always_utf8(read_rows, text):
    assert read_rows(f"{text},a\n", header=NAMES) == ([[text, "a"]], {})


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("rows.csv.gz", gzip.compress),
        ("rows.CSV.BZ2", bz2.compress),
        ("rows.csv.xz", lzma.compress),
        ("rows.csv.zst", zstd.compress),
        ("export.zip", lambda data: zip_files({"in/a.csv": data, "__MACOSX/._a.csv": ""})),
    ],
)
def test_a_compressed_file_is_read_unless_it_is_truncated(read_rows, name, compress):
    content = compress(join_rows([NAMES, *ROWS], ",").encode())
    assert read_rows(content, name) == (ROWS, {})
    with pytest.raises(InputError, match="cannot be read"):
        read_rows(content[:-12], name)


def test_an_archive_of_several_files_is_refused(read_rows):
    with pytest.raises(InputError, match=r"holds 2 files \(a.csv, b.csv\)"):
        read_rows(zip_files({"a.csv": "", "b.csv": ""}), "rows.zip")


def test_the_size_limit_applies_to_the_decompressed_bytes(read_rows, monkeypatch):
    monkeypatch.setattr(readers, "MAX_DATA_BYTES", 1000)
    content = b"text,topic\na,b\n".ljust(1000, b"\n")
    assert read_rows(gzip.compress(content), "rows.csv.gz") == ([["a", "b"]], {})
    with pytest.raises(InputError, match="too much once decompressed"):
        read_rows(gzip.compress(content + b"\n"), "rows.csv.gz")


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "values"])
@pytest.mark.parametrize("indent", [None, 2])
def test_every_json_layout_of_pandas_is_read(read_rows, orient, indent):
    content = FRAME.to_json(orient=orient, indent=indent)
    header = NAMES if orient == "values" else ()
    assert read_rows(content, "rows.json", header) == (FRAME.to_numpy().tolist(), {})


@pytest.mark.parametrize(
    "document", [FRAME.to_dict("list"), {"page": 1, "items": FRAME.to_dict("records")}]
)
def test_json_columns_and_an_envelope_are_read(read_rows, document):
    assert read_rows(json.dumps(document), "rows.json") == (FRAME.to_numpy().tolist(), {})


@pytest.mark.parametrize("orient", ["columns", "index"])
def test_a_missing_json_column_is_reported_with_the_real_columns(read_rows, orient):
    with pytest.raises(InputError, match=r"It has: text, topic\."):
        read_rows(FRAME.to_json(orient=orient), "rows.json", names=["body"])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"text": "cut off", "topic":', "not a JSON object"),
        ("[WARN] retrying", "not a JSON object"),
        ("null", "not a JSON object"),
        ('{"text": ["a"], "topic": "help"}', "cell is not text"),
        ('{"text": "half \\ud83d", "topic": "help"}', "cell is not text"),
        ('{"body": "renamed", "queue": "help"}', "no prompt"),
    ],
)
def test_one_bad_json_line_is_set_aside(read_rows, line, reason):
    lines = [json.dumps(dict(zip(NAMES, row, strict=True))) for row in ROWS]
    content = "\n".join([*lines[:3], "", line, *lines[3:]])
    assert read_rows(content, "rows.jsonl") == (ROWS, {5: reason})


@pytest.mark.parametrize("indent", [None, 2])
def test_a_truncated_json_array_is_refused(read_rows, indent):
    content = FRAME.to_json(orient="records", indent=indent).removesuffix("]")
    with pytest.raises(InputError, match="array is not closed"):
        read_rows(content, "rows.json")


def test_stray_quotes_in_a_single_column_are_reported(read_rows):
    rows, reasons = read_rows('text\na\n"b\nc\nd"\ne\nf\n', names=["text"])
    assert (rows, list(reasons)) == ([["a"], ["e"], ["f"]], [3, 4, 5])


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("gap", [0, 5])
@pytest.mark.parametrize("step", [1, -1], ids=["text first", "topic first"])
def test_two_stray_quotes_do_not_merge_the_rows_between_them(read_rows, separator, gap, step):
    rows = [*ROWS[:4], ['"as they say', "help"], *ROWS[4 : 4 + gap], ['a 12"', "sales"], *ROWS[9:]]
    assert read_rows(join_rows([row[::step] for row in [NAMES, *rows]], separator)) == (rows, {})


def test_stray_quotes_among_free_text_answers_are_reported(read_rows):
    content = 'text,topic\nwho,Ada\n"when,March\nwhere,Oslo\nsize 5",six\nwhy,rain\n'
    reasons = dict.fromkeys([3, 4, 5], "stray quotation mark")
    assert read_rows(content) == ([["who", "Ada"], ["why", "rain"]], reasons)


def test_an_unclosed_quote_sets_aside_only_its_line(read_rows):
    content = join_rows([NAMES, ['"open', "help"], *ROWS, ['"a, b"', "help"]], ",")
    assert read_rows(content) == ([*ROWS, ["a, b", "help"]], {2: "stray quotation mark"})


@pytest.mark.parametrize("header", [(), NAMES])
@pytest.mark.parametrize("name", ["rows.tsv", "rows.txt"])
def test_an_unquoted_tsv_is_read_verbatim(read_rows, header, name):
    texts = ["dull, flat", '"Fine" I said', '"a title"', 'the "end', '"so, so; so', "a|b"]
    rows = [[text, "3,17"] for text in texts]
    assert read_rows(join_rows(rows if header else [NAMES, *rows], "\t"), name, header) == (
        rows,
        {},
    )


def test_a_headerless_file_that_two_separators_fit_is_refused(read_rows):
    with pytest.raises(InputError, match="both ',' and ';' split its rows"):
        read_rows("a, b;x\nc, d;y\n", header=NAMES)


def test_a_single_column_keeps_its_unquoted_commas(read_rows):
    rows = [["text, please"], *[["hello"]] * 300, ["a; b, c|d\te"]]
    assert read_rows(join_rows([["text"], *rows], ","), names=["text"]) == (rows, {})


@pytest.mark.parametrize("cell", [r'"say \"hi\", ok"', '"say ""hi"", ok"  '])
def test_backslash_escapes_and_padding_after_a_quote_are_read(read_rows, cell):
    assert read_rows(f"text,topic\n{cell},help\n") == ([['say "hi", ok', "help"]], {})


@pytest.mark.parametrize(
    "line",
    ["Well, no,help", "Well,no,help", "Well, no,help,", "Well, no,help,a note", "Oh, no,new"],
)
def test_a_row_that_overflows_into_a_sparse_column_is_set_aside(read_rows, line):
    rows = [[*NAMES, "note"], *([*row, ""] for row in ROWS), ["noted", "rare", "call back"]]
    expected = [*ROWS, ["noted", "rare"]], {15: "more cells than the header"}
    assert read_rows(join_rows(rows, ",") + line) == expected


def test_line_numbers_count_titles_and_the_lines_of_a_cell(read_rows):
    content = 'Export\n\ntext,topic\n"Dear all,\nthanks",help\nx,y,z\n'
    assert read_rows(content) == (
        [["Dear all,\nthanks", "help"]],
        {6: "more cells than the header"},
    )


@pytest.mark.parametrize("text", ["pay 1,200\nor less", 'a,b ""c""\nd', "Hi, Bo\nbye", "x,\ny"])
def test_a_multiline_cell_with_as_many_commas_as_a_row_stays_whole(read_rows, text):
    content = join_rows([NAMES, ["other", "350"], [f'"{text}"', "7"]], ",")
    assert read_rows(content) == ([["other", "350"], [text.replace('""', '"'), "7"]], {})


def test_cells_that_all_embed_a_table_are_not_split(read_rows):
    rows = [[f"item,price\nnail,{number}\nbolt", "help"] for number in range(5)]
    assert read_rows(pd.DataFrame(rows, columns=NAMES).to_csv(index=False)) == (rows, {})


def write_csv(rows, separator, **options):
    csv.writer(buffer := io.StringIO(newline=""), delimiter=separator, **options).writerows(rows)
    return buffer.getvalue()


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("step", [1, -1], ids=["text first", "topic first"])
@pytest.mark.parametrize(
    ("cell", "other_texts", "options"),
    [
        ("part|size\nbolt|4\nnut", [], {"lineterminator": "\n"}),
        ("one|help\ntwo|sales\nthree", [], {}),
        ("one|help\ntwo|sales\nthree", [], {"lineterminator": "\n", "quoting": csv.QUOTE_ALL}),
        ("one|help\ntwo|sales\nthree", ["Dear all\nthanks"], {"lineterminator": "\n"}),
        ("one|help\ntwo|sales\nthree", ['a "b"', 'c "d"', '5" nail'], {"lineterminator": "\n"}),
    ],
    ids=["no topic values", "CRLF records", "all quoted", "other quoted cell", "escaped quotes"],
)
def test_a_written_cell_whose_lines_look_like_rows_stays_whole(
    read_rows, separator, step, cell, other_texts, options
):
    cell = "\n".join(separator.join(line.split("|")[::step]) for line in cell.split("\n")[::step])
    rows = [*ROWS, *([text, "help"] for text in [cell, *other_texts]), *ROWS]
    content = write_csv([row[::step] for row in [NAMES, *rows]], separator, **options)
    assert read_rows(content) == (rows, {})


WORDS = st.sampled_from(["so", "it ", ", ", "; ", '"', '""', "\n", ",\n", "'", "\\", "é"])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.lists(WORDS).map(lambda words: "a" + "".join(words)), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([1, -1]),
)
def test_prose_from_a_csv_writer_round_trips(texts, separator, quoting, step):
    rows = [[text, "help"][::step] for text in texts]
    lines = io.StringIO(write_csv(rows, separator, quoting=quoting), newline="").readlines()
    records = split_records(lines, separator, 2, 0)
    assert [(record.cells, record.error) for record in records] == [(row, None) for row in rows]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.text('ab ,"', max_size=6), max_size=8), st.sampled_from([1, -1]))
def test_an_unquoted_tsv_gives_one_record_for_each_line(texts, step):
    rows = [row[::step] for row in [*ROWS[:2], *([text, "help"] for text in texts)]]
    records = split_records(join_rows(rows, "\t").splitlines(keepends=True), "\t", 2, 0)
    assert [record.line for record in records] == list(range(1, len(rows) + 1))
