"""The data sets and the recommender give one answer, or one error, for the same text."""

import csv
import datetime
import gzip
import io
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxreplay import datasets, tables
from jaxreplay.datasets._files import delimited
from jaxreplay_agents.recommend import Columns, read_impressions

HEADER = "episode,reward,obs,next_obs,action,terminated"
NAMES = {"item": "episode", "time": "obs", "reward": "reward"}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def log(rewards, delimiter=",", episodes=None):
    """Returns the text of a log that both products can read, with an episode in each row."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(HEADER.split(","))
    for row, reward in enumerate(rewards):
        writer.writerow([episodes[row] if episodes else f"e{row}", reward, row, row + 1, 0, 1])
    return text.getvalue()


def write(content):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path("log")


def assert_both_read(content, rewards):
    expected = np.float32(rewards).tolist()
    assert datasets.load(write(content)).steps.reward.tolist() == expected
    assert read_impressions("log", Columns(**NAMES)).reward.tolist() == expected


def assert_both_refuse(content, message):
    with pytest.raises(ValueError, match=f"^log: {re.escape(message)}") as first:
        datasets.load(write(content))
    with pytest.raises(ValueError, match=r"^log, ") as second:
        read_impressions("log", Columns(**NAMES))
    assert str(second.value)[len("log, ") :].startswith(str(first.value)[len("log: ") :])


@pytest.mark.parametrize(
    ("delimiter", "cells", "numbers"),
    [
        (",", ["1250.5", "1e-3", "+.5", "\N{MINUS SIGN}2"], [1250.5, 0.001, 0.5, -2]),
        (",", ["1,250.5", "1,250", "1'000"], [1250.5, 1250, 1000]),
        (",", ["1.250", "2"], [1.25, 2]),
        (",", ["TRUE", "no", "np.True_", "np.float32(0.5)"], [1, 0, 1, 0.5]),
        (";", ["1.250,5", "1.250", "1\xa0000"], [1250.5, 1250, 1000]),
        (";", ["1,250", "2"], [1.25, 2]),
        (";", ["1.250", "0.5"], [1.25, 0.5]),
        ("\t", ["1,250", "0,5"], [1.25, 0.5]),
        ("|", ["1.250.000", "1.250"], [1250000, 1250]),
    ],
)
@pytest.mark.parametrize("block", [16, 2**21])
def test_data_sets_and_the_recommender_read_a_number_alike(
    monkeypatch, block, delimiter, cells, numbers
):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", block)
    assert_both_read(log(cells, delimiter), numbers)


def test_another_column_may_show_that_a_mark_is_decimal():
    assert_both_read(log(["1.250", "2"], ";").replace(";1;2;", ";1.5;2;"), [1.25, 2])


@pytest.mark.parametrize(
    ("delimiter", "cell", "cause"),
    [
        (",", "$982.09", "but it must be a number, with no unit or currency"),
        (",", "12%", "but it must be a number"),
        (",", "#N/A", "but it must be a number"),
        (",", "(2.5)", "but it must be a number"),
        (",", "1,250", "where ',' may mark decimals or thousands"),
        (";", "1.250", "where '.' may mark decimals or thousands"),
        (",", "[1, 2]", "which has shape (2,), but the rows before it have ()"),
    ],
)
def test_data_sets_and_the_recommender_refuse_a_cell_in_the_same_words(delimiter, cell, cause):
    assert_both_refuse(log(["1", cell, "3"], delimiter), f"line 3: 'reward' is {cell!r}, {cause}")


def test_a_column_has_one_decimal_mark():
    message = "line 4: 'reward' is '0,5', but it must be a number, with '.' as its decimal mark"
    assert_both_refuse(log(["0.5", "1.5", "0,5"]), message)


@pytest.mark.parametrize(
    "cell", ["[1, x]", "[1, 2", "[0.1 ... 0.3]", "[[1], 2]", "[]", "[1 2'000]"]
)
def test_a_broken_list_is_named_by_its_line(cell):
    text = f'obs,action,reward,terminated\n"[1, 2]",0,1,0\n"{cell}",0,1,1\n'
    with pytest.raises(ValueError, match=re.escape(f"line 3: 'obs' is {cell!r}")):
        datasets.load(write(text))


@pytest.mark.parametrize("label", ["#N/A", "#12", "#sale", "//x"])
def test_a_row_that_starts_with_a_hash_is_kept(label):
    assert_both_read(log([1, 2, 3], episodes=["a", label, "b"]), [1, 2, 3])


def test_a_row_whose_first_number_is_a_spreadsheet_error_is_refused():
    text = "reward,episode,obs,action\n1,a,0,0\n#N/A,a,1,0\n3,a,2,0\n"
    assert_both_refuse(text, "line 3: 'reward' is '#N/A'")


CLEAN = log([1, 2, 3])


@pytest.mark.parametrize(
    "line", ["", " , ,,,,", "#", "# Run 2, seed 5", HEADER, f"# {HEADER}", f"#{HEADER}"]
)
def test_a_line_without_data_is_skipped(line):
    assert_both_read(CLEAN.replace("e1", f"{line}\ne1"), [1, 2, 3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("e1", "# e1"), "line 3: it starts like a comment"),
        (CLEAN + "#N/A,1\n", "line 5: it has 2 fields"),
        (CLEAN + "e3,1", "line 5: it has 2 fields"),
        (CLEAN + ",6,3,6,0,3\n", "line 5: 'episode' is missing"),
        ("e9,9,9,9,0,1\n" + CLEAN, "line 1: it looks like a row, but the header is on line 2"),
        (CLEAN.replace("e2", '"e2'), "line 4: a quote is never closed"),
        (CLEAN.replace("e1", "é").encode("cp1252"), "line 3: 'episode' is '\ufffd', which is not"),
        (CLEAN.replace("e1", "1.23457E+17"), "line 3: 'episode' is '1.23457E+17', which a spread"),
        (CLEAN.replace("e1", "e" * 131_073), "line 3: field larger than field limit"),
        (CLEAN + "," * (2**24 + 1), "line 5: it has over 16,777,216 characters"),
    ],
    ids=lambda value: value if value[:4] == "line" else "",
)
def test_a_row_that_cannot_be_read_is_refused_and_never_dropped(content, message):
    assert_both_refuse(content, message)


def test_a_row_that_equals_a_header_of_numbers_is_data():
    impressions = read_impressions(write("0,1,2\n0,1,2\n"), Columns(item=0, time=1, reward=2))
    assert impressions.reward.tolist() == [2]


def test_labels_that_numpy_wrote_in_full_are_not_taken_for_rounded():
    assert_both_read(log([1, 2], episodes=[f"{number:.18e}" for number in (11, 12)]), [1, 2])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_is_the_same_wherever_a_block_ends(encoding, ending):
    text = "Zoë\n\n矗😀,x\nend"
    Path("log.gz").write_bytes(
        gzip.compress(f"\ufeff{text}".replace("\n", ending).encode(encoding))
    )
    for size in range(1, 12):
        assert "".join(tables.read_text(Path("log.gz"), size)) == text


def test_bytes_that_are_not_utf_8_are_harmless_where_they_are_not_read():
    text = "Café\n" + CLEAN.replace("\n", ",é\n")
    assert_both_read(text.encode("cp1252"), [1, 2, 3])


CELLS = st.text('ab1 ,";#\né', max_size=4)


@settings(max_examples=150, deadline=None)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=6),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    size=st.sampled_from([5, 20, 1000]),
)
def test_rows_and_their_lines_are_those_that_were_written(tmp_path_factory, rows, quoting, size):
    text = io.StringIO()
    text.write("x,y,z\n")
    expected = []
    for row in rows:
        if "".join(row).strip():
            expected.append((text.getvalue().count("\n") + 1, row[2].strip(), row[0].strip()))
        style = csv.QUOTE_ALL if "#" in row[0] else quoting
        csv.writer(text, quoting=style, lineterminator="\n").writerow(row)
    path = tmp_path_factory.getbasetemp() / "rows.csv"
    path.write_bytes(text.getvalue().encode())

    file = tables.CsvFile.with_header(path, lambda names: "z" in names)
    found = [
        (line, row["z"].strip(), row["x"].strip())
        for block in file.blocks({"z": 2, "x": 0}, size)
        for line, row in zip(block.lines, block.cells.to_pylist(), strict=True)
    ]
    assert found == expected


def feature(cells, **options):
    rows = "".join(f'a,{row},0,"{cell}"\n' for row, cell in enumerate(cells))
    columns = Columns(item="i", time="t", reward="r", user_features=["f"], **options)
    return read_impressions(write(f"i,t,r,f\n{rows}"), columns).features["f"]


@pytest.mark.parametrize(
    "form",
    ["${}", "-${}", "$({})", "{} €", "R$ {}", "USD {}", "{}%", "{} kg", "{}kg", "{} km/h", "{}°C"],
)
def test_amounts_with_a_unit_are_labels_only_if_the_user_says_so(form):
    cells = [form.format(number) for number in ("982.09", "1,200.5", "3")]
    with pytest.raises(ValueError, match=r"line 2: 'f' .* no unit .* name it in categories"):
        feature(cells)
    assert sorted(feature(cells, categories=["f"]).names) == sorted(cells)


def test_a_word_that_outnumbers_the_numbers_does_not_make_them_labels():
    with pytest.raises(ValueError, match=r"line 4: 'f' is '\?'.* name it in categories"):
        feature(["31", "45", "?", "?", "?", "?"])


@pytest.mark.parametrize(
    "cells",
    [["18-24", "25-34", "65+"], ["10.0.0.1", "1.2.3"], ["81ce123c", "3fa9"], ["NO", "SE", "DK"]],
)
def test_labels_with_digits_stay_labels(cells):
    assert sorted(feature(cells).names) == sorted(cells)


def times(cells, **options):
    rows = "".join(f'{row},"{cell}",0\n' for row, cell in enumerate(cells))
    log = read_impressions(
        write(f"i,t,r\n{rows}"), Columns(item="i", time="t", reward="r", **options)
    )
    return log.time[np.argsort(log.item.codes)].astype("M8[us]").tolist()


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ("2024-02-03T13:05:07.123456789Z", "2024-02-03T13:05:07.123456"),
        ("2024-02-03 13:05:07,5", "2024-02-03T13:05:07.500"),
        ("20240203T130507", "2024-02-03T13:05:07"),
        ("2024/02/03 1:05", "2024-02-03T01:05"),
        ("2024.02.03", "2024-02-03"),
        ("03.02.2024 23:59", "2024-02-03T23:59"),
        ("03.02.24", "2024-02-03"),
        ("31-01-2024", "2024-01-31"),
        ("1/31/24 12:05 AM", "2024-01-31T00:05"),
        ("1/31/70 12:05pm", "1970-01-31T12:05"),
        ("1/31/2024, 1:05:07 PM", "2024-01-31T13:05:07"),
        ("3-Feb-24", "2024-02-03"),
        ("February 3, 2024 1 PM", "2024-02-03T13:00"),
        ("Sat Feb  3 13:05:07 UTC 2024", "2024-02-03T13:05:07"),
        ("3 Feb 2024 13:05 utc", "2024-02-03T13:05"),
        ("3 Feb 2024 13:05 -0330", "2024-02-03T16:35"),
        ("3 Feb 2024 13:05 GMT+3", "2024-02-03T10:05"),
        ("3 Feb 2024 1:05 PM UTC +03:00", "2024-02-03T10:05"),
    ],
)
@pytest.mark.parametrize("settled", [False, True])
def test_a_date_is_the_one_that_its_writer_meant(cell, meant, settled):
    order = "mdy" if cell.startswith("1/31") else "dmy"
    options = {"date_order": order} if settled else {}
    assert times([cell], **options) == [datetime.datetime.fromisoformat(meant)]


@pytest.mark.parametrize(
    "cell",
    [
        "13:05",
        "Jan 31 13:05",
        "January 2024",
        "2024-01",
        "Monday",
        "2024-31-01",
        "24-01-31",
        "240131 13:05",
        "31 Jan 2024 13:05 CST",
        "31 Jan 2024 13:05 CET+1",
        "31 Jan 2024 25:05",
        "about 31 Jan 2024",
    ],
)
def test_no_part_of_a_date_is_made_up(cell):
    with pytest.raises(ValueError, match=r"line 3: 't' is .* must be a time"):
        times(["30 Jan 2024", cell, "29 Jan 2024"])


def test_the_order_of_day_and_month_holds_for_the_whole_column():
    assert [time.month for time in times(["01/02/2024", "13/02/2024"])] == [2, 2]
    assert [time.month for time in times(["01/02/2024", "01/13/2024"])] == [1, 1]
    with pytest.raises(ValueError, match="line 3: 't' is '01/13/2024'"):
        times(["13/01/2024", "01/13/2024"])
    with pytest.raises(ValueError, match="line 2: 't' is '13/01/2024'"):
        times(["13/01/2024"], date_order="mdy")
