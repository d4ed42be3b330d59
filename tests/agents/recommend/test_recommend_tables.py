"""From a table on disk to episodes: as people save it, and against a plain-Python model."""

import dataclasses
import datetime
import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxreplay_agents.recommend import Columns, read_impressions

NAMES = {"user": "user", "item": "item", "time": "time"}
COLUMNS = Columns(**NAMES, reward="paid", user_features=["age", "land"])
CLEAN = """\
user,item,time,paid,age,land
ann,hat,2024-01-31 13:05:00,1250.5,31,DE
ann,café,2024-02-03 00:30:00,0.001,31,DE
bob,hat,2024-02-01 09:00:00,-2,,FR
"""
ROWS = [
    ("ann", "hat", "2024-01-31T13:05:00", 1250.5, 31, "DE"),
    ("ann", "café", "2024-02-03T00:30:00", float(np.float32(0.001)), 31, "DE"),
    ("bob", "hat", "2024-02-01T09:00:00", -2, None, "FR"),
]
HEADER, *LINES = CLEAN.splitlines()
RECORDS = [dict(zip(HEADER.split(","), row, strict=True)) for row in ROWS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SESSIONS = [
    {"user": user, "age": age, "land": land, "tags": [{"x": 1}], "events": events}
    for user, age, land in [("eve", 9, "UK"), ("ann", 31, "DE"), ("bob", None, "FR")]
    for events in [[{"item": r[1], "time": r[2], "paid": r[3]} for r in ROWS if r[0] == user]]
]
NESTED = "".join(json.dumps(session) + "\n" for session in SESSIONS)
BARE = CLEAN.removeprefix(HEADER + "\n")
NUMBERED = Columns(user=1, item=2, time=3, reward=4, user_features=[5, 6], header=False)


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes as they are, and records as Parquet."""

    def write(content, name="log"):
        path = tmp_path / name
        if isinstance(content, list):
            pyarrow.parquet.write_table(pa.Table.from_pylist(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def text(labels):
    return labels.names[labels.codes].tolist()


def rows(log):
    ages, lands = log.features.values()
    columns = (
        text(log.user),
        text(log.item),
        log.time.astype("M8[us]").astype("M8[s]").astype(str).tolist(),
        log.reward.tolist(),
        [None if np.isnan(age) else age for age in ages],
        text(lands),
    )
    return list(zip(*columns, strict=True))


def dated(spell):
    return re.sub(r"2024[^,]*", lambda m: spell(datetime.datetime.fromisoformat(m[0])), CLEAN)


def seconds(time):
    return int(time.replace(tzinfo=datetime.timezone.utc).timestamp())


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "exponent": CLEAN.replace("0.001", "1e-3"),
    "title": "Ads by user, January\n\n" + CLEAN,
    "blank rows": CLEAN.replace("DE\n", "DE\n\n,,,,,\n"),
    "a separator after a row": CLEAN.replace("FR\n", "FR,\n"),
    "an unused last column, left out": CLEAN.replace(HEADER, HEADER + ",note"),
    "blank rows of another width": CLEAN.replace("DE\n", "DE\n  \n,,\n"),
    "anything in an unused column": CLEAN.replace("\n", ',"caf#,\n""x"""\n')
    .replace('"caf#,\n""x"""', "note", 1)
    .encode()
    .replace(b"#", b"\xe9"),
    "spaces": CLEAN.replace(",", ", ").replace("hat", '"hat"'),
    "letter case": CLEAN.replace(HEADER, HEADER.upper()),
    "unsorted": "\n".join([HEADER, *reversed(LINES)]),
    "day first": dated(lambda time: f"{time:%d/%m/%Y %H:%M}"),
    "month first": dated(lambda time: f"{time:%m/%d/%y %I:%M %p}"),
    "month names": dated(lambda time: f'"{time:%b %d, %Y %H:%M}"'),
    "zone": dated(lambda time: f"{time - datetime.timedelta(hours=3.5):%d.%m.%Y %H:%M} -03:30"),
    "seconds": dated(lambda time: f"{seconds(time)}"),
    "milliseconds": dated(lambda time: f"{seconds(time)}000"),
    "nanoseconds": dated(lambda time: f"{seconds(time)}000000000"),
    "compact minutes": dated(lambda time: f"{time:%Y%m%d%H%M}"),
    "compact seconds": dated(lambda time: f"{time:%Y%m%d%H%M%S}"),
    "compact milliseconds": dated(lambda time: f"{time:%Y%m%d%H%M%S}000"),
    **{word: CLEAN.replace(",,", f",{word},") for word in ("NA", "null", "#N/A", "None", r"\N")},
    "json array": json.dumps(RECORDS),
    "json array over many lines": "// Ads\r\n" + json.dumps(RECORDS, indent=2),
    "json lines": JSON_LINES,
    "json lines with comments": "# Ads, January\n" + JSON_LINES.replace("\n", "\n// Next\n", 1),
    "json lines of mixed case and types": JSON_LINES.replace('"paid": -2', '"Paid": "-2"'),
    "json lines with nan": JSON_LINES.replace("null", "NaN"),
    "sessions": NESTED,
    "sessions in an array": json.dumps(SESSIONS, indent=1),
    "sessions of mixed case": NESTED.replace('"events": [{"item"', '"Events": [{"Item"', 1),
    "parquet": [r | {"time": datetime.datetime.fromisoformat(r["time"])} for r in RECORDS],
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(write, form):
    assert rows(read_impressions(write(SAVED[form]), COLUMNS)) == ROWS


@pytest.mark.parametrize("suffix", ["gz", "bz2", "zst"])
def test_a_user_goes_on_across_files_of_any_format(write, tmp_path, suffix):
    files = [write(RECORDS[1:]), tmp_path / f"a.csv.{suffix}"]
    with pa.output_stream(files[1]) as stream:
        stream.write(f"{HEADER}\n{LINES[0]}".encode())
    assert rows(read_impressions(files, COLUMNS)) == ROWS
    with pytest.raises(ValueError, match="each once"):
        read_impressions([*files, files[0]], COLUMNS)
    with pytest.raises(ValueError, match="only one's times are dates"):
        read_impressions([*files, write(dated(lambda _: "45322.5"), "serial")], COLUMNS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("paid", "cost"), "has no column 'paid'. It has: 'user', 'item'"),
        (CLEAN.replace("land", "paid"), "more than one column 'paid'"),
        ("Title\n\n" + CLEAN.replace("\nbob", "\n\nbob").replace("-2,", "NaN,"), "line 7: 'paid'"),
        (CLEAN.replace("0.001", ""), "line 3: 'paid' is missing"),
        (CLEAN.replace("0.001", "1e39"), "line 3: 'paid' is '1e39', but a reward must be finite"),
        (CLEAN.replace(",-2,,FR", ""), "line 4: it has 3 fields, .* 'paid' is missing"),
        (CLEAN.replace("café", '"café'), "line 3: .* Check its quotes"),
        (CLEAN.replace(",DE", ',"DE', 1), "line 2: .* Check its quotes"),
        (CLEAN.replace("-2", "-2,5"), "line 4: it has 7 fields, but the header has 6"),
        (JSON_LINES.replace('"FR"', '["FR"]'), "line 3: 'land' is not one value"),
        (JSON_LINES.replace("}\n", "}, ", 1), "line 1 is not one JSON object"),
        (CLEAN.replace("2024-02-03", "2024-02-30"), "line 3: 'time' is '2024-02-30"),
        (CLEAN.replace("09:00:00", "09:00:00Z"), "line 4: .* some times have a zone"),
        (CLEAN.replace("bob", "1.23457E+17"), "line 4: 'user' .* a spreadsheet has rounded"),
        (CLEAN.encode("cp1252"), "line 3: 'item' .* not UTF-8"),
        (CLEAN.replace(",,", ",old,"), "line 4: 'age' is 'old'.* name it in categories"),
        (HEADER, "has no rows"),
        (JSON_LINES.replace('"item": "hat", ', "", 1), "line 1: 'item' is missing"),
        (JSON_LINES[:-9], "line 3 is not one JSON object"),
        (json.dumps(RECORDS, indent=1)[:-9], "is not one JSON array: .* line 24"),
        (json.dumps([*RECORDS, 7]), "record 4 is not a JSON object"),
        (json.dumps([*RECORDS, RECORDS[0] | {"paid": "?"}]), "record 4: 'paid' is '.?'"),
        ("[]", "has no rows"),
        (b"\x89HDF\0", "is not CSV, Parquet or JSON"),
        (CLEAN.replace("0.001", "NA"), "line 3: 'paid' is 'NA', but it must be a number"),
        (
            dated(lambda time: f"{time:%Y%m%d%H}".replace("0203", "0230")),
            "line 3: 'time' is '2024023000', but the others are dates",
        ),
        ([*RECORDS, RECORDS[0] | {"paid": np.nan}], "row 4: 'paid' is 'nan'"),
        ([RECORDS[0] | {"user": 2.0**60}], "row 1: 'user' .* lost digits"),
        (NESTED.replace("0.001", "oops"), "line 2 is not one JSON object"),
        (NESTED.replace("2024-02-03", "soon"), "line 2, event 2: 'time' is 'soon"),
        (NESTED.replace(', "paid": -2', ""), "line 3, event 1: 'paid' is missing"),
        (NESTED.replace('"events": []', '"events": [7]'), "line 1, event 1 is not a JSON object"),
        (NESTED.replace(', "events": []', ""), "line 1: 'events' is missing"),
        (NESTED.replace('"x"', '"item"'), "in both 'tags' and 'events'"),
        (b"PAR1 and no more", "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_names_the_file_the_record_and_the_field(write, content, message):
    path = write(content)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}.*{message}"):
        read_impressions(path, COLUMNS)


def test_a_name_means_the_sessions_field_unless_it_starts_with_the_list(write):
    path = write(
        '{"id": 5, "ts": 1, "seen": [{"id": 6, "ts": 3, "r": 0}, {"id": 7, "ts": 2, "r": 1}]}'
    )
    log = read_impressions(path, Columns(user="id", item="seen.id", time="seen.ts", reward="r"))
    assert (text(log.user), text(log.item), log.reward.tolist()) == (["5"] * 2, ["7", "6"], [1, 0])


def test_sessions_are_read_and_located_past_the_first_block(write):
    columns = Columns(**NAMES, reward="paid")
    assert len(read_impressions(write(NESTED * 2000), columns)) == 6000
    with pytest.raises(ValueError, match="line 6003, event 1: 'paid' is 'x'"):
        read_impressions(write(NESTED * 2000 + NESTED.replace(": -2", ': "x"')), columns)


def test_labels_are_worth_what_the_user_says_and_none_is_left_out(write):
    path = write("user,item,time,kind\na,x,1,view\na,y,2,order\na,x,3,view\n")
    columns = Columns(**NAMES, reward="kind", reward_values={"order": 9, "cart": 1, "view": -1})
    assert read_impressions(path, columns).reward.tolist() == [-1, 9, -1]
    with pytest.raises(ValueError, match=r"line 3: 'kind' is 'order', but .* has only 'view'"):
        read_impressions(path, dataclasses.replace(columns, reward_values={"view": 0}))
    with pytest.raises(ValueError, match=r"line 2: 'kind' is 'view'.* worth in reward_values"):
        read_impressions(path, Columns(**NAMES, click="kind"))


WITHOUT_HEADER = {
    "commas": BARE,
    "tabs, bom and crlf": "\ufeff" + BARE.replace(",", "\t").replace("\n", "\r\n"),
    "decimal commas": BARE.replace(",", ";").replace(".", ","),
    "double colons": dated(lambda time: f"{seconds(time)}").split("\n", 1)[1].replace(",", "::"),
    "blank rows": "\n" + BARE.replace("DE\n", "DE\n\n,,\n"),
    "parquet": RECORDS,
}


@pytest.mark.parametrize("form", WITHOUT_HEADER)
def test_a_file_with_no_header_is_read_by_number_from_its_first_row(write, form):
    assert rows(read_impressions(write(WITHOUT_HEADER[form]), NUMBERED)) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BARE.replace("1250.5", "x"), ", line 1: column 4 is 'x'"),
        (CLEAN, ", line 1: column 3 is 'time'"),
        (BARE.replace(",-2,,FR", ""), ", line 3: .* other rows have 6, so column 4 is missing"),
        (BARE.replace("1250.5", "1,250.5"), ", line 1: it has 7 fields, but other rows have 6"),
        ("a,b,1,0\n", " has no column 6: its rows have 4"),
        (JSON_LINES, " is JSON, whose fields go by name"),
        ("\n", " has no rows"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_fault_in_a_file_with_no_header_names_the_line_and_the_number(write, content, message):
    path = write(content)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}{message}"):
        read_impressions(path, NUMBERED)


def test_numbers_are_names_unless_the_user_says_that_there_is_no_header(write):
    columns = Columns(item="1", time="2", reward="3")
    assert text(read_impressions(write("0,1,2,3\n7,hat,5,1\n"), columns).item) == ["hat"]
    with pytest.raises(ValueError, match="pass --no-header"):
        read_impressions(write("hat,5,1\n"), columns)


def test_an_ambiguous_number_or_date_is_refused_until_the_user_settles_it(write):
    path = write("user;item;time;paid\nann;hat;01/02/2024;1.250\n")
    with pytest.raises(ValueError, match=r"line 2: 'time' .* Set date_order"):
        read_impressions(path, Columns(**NAMES, reward="paid"))
    with pytest.raises(ValueError, match=r"line 2: 'paid' .* Set decimal"):
        read_impressions(path, Columns(**NAMES, reward="paid", date_order="dmy"))
    for order, mark, day, paid in [("dmy", ",", "02-01", 1250), ("mdy", ".", "01-02", 1.25)]:
        log = read_impressions(
            path, Columns(**NAMES, reward="paid", date_order=order, decimal=mark)
        )
        assert (log.time.astype("M8[us]")[0], log.reward[0]) == (np.datetime64(f"2024-{day}"), paid)


def test_the_decimal_mark_of_a_csv_leaves_the_numbers_of_json_alone(write):
    files = [
        write("user;item;time;paid\nann;hat;1;1.125\n", "csv"),
        write('{"user": "ann", "item": "hat", "time": 2, "paid": 1.125}'),
    ]
    log = read_impressions(files, Columns(**NAMES, reward="paid", decimal=","))
    assert log.reward.tolist() == [1125, 1.125]


@pytest.mark.parametrize("big", [2**63 - 2, 2**64 - 2])
def test_64_bit_ids_keep_their_last_digit_and_match_across_formats(write, tmp_path, big):
    ids = [big, big + 1]
    table = {"user": pa.array(ids, pa.uint64()), "item": [7, 7], "time": [1, 1], "paid": [0, 0]}
    pyarrow.parquet.write_table(pa.table(table), tmp_path / "parquet")
    files = [
        tmp_path / "parquet",
        write("user,item,time,paid\n" + "".join(f"{user},7.0,2,0\n" for user in ids), "csv"),
        write("\n".join(json.dumps({"user": u, "item": 7, "time": 3, "paid": 0}) for u in ids)),
    ]
    log = read_impressions(files, Columns(**NAMES, reward="paid"))
    assert text(log.user) == [str(big)] * 3 + [str(big + 1)] * 3
    assert log.item.names.tolist() == ["7"]


def test_clicks_and_conversions_are_worth_what_the_user_says(write):
    path = write("item,time,c,v\na,1,true,0\na,2,2,1\na,3,no,0\n")
    columns = Columns(
        item="item", time="time", click="c", conversion="v", click_value=0.5, conversion_value=10
    )
    episodes = read_impressions(path, columns).episodes()
    assert episodes.returns.tolist() == [0.5, 11, 0]  # With no user, each row is an episode.
    assert episodes.steps.terminated.all()
    assert (episodes.steps.obs["items"] == -1).all()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({}, "name either a reward column"),
        ({"reward": "r", "click": "c"}, "name either a reward column"),
        ({"reward": "r", "click_value": 2}, "needs click"),
        ({"click": "c", "context_features": ["c"]}, "not known beforehand"),
        ({"click": "c", "categories": ["zip"]}, "not as a feature"),
        ({"click": "c", "header": False}, "by number, from 1: not 'user'"),
        ({"click": "c", "reward_values": {"a": 1}}, "needs a reward column"),
        ({"reward": "r", "reward_values": {"a": "nan"}}, "has 'nan' for 'a'"),
    ],
)
def test_columns_that_make_no_sense_together_are_refused(names, message):
    with pytest.raises(ValueError, match=message):
        Columns(**NAMES, **names)


def test_the_clock_is_that_of_each_row_and_needs_dates(write):
    columns = Columns(**NAMES, reward="paid", clock=True)
    features = read_impressions(write(CLEAN), columns).features
    assert text(features["hour"]) == ["13", "0", "9"]
    assert text(features["weekday"]) == ["2", "5", "3"]  # Wednesday, Saturday, Thursday.
    with pytest.raises(ValueError, match="not a date"):
        read_impressions(write(dated(lambda time: f"{45000 + time.day}.5")), columns)


@pytest.mark.parametrize(
    ("numbers", "times"),
    [
        ([2024013114, 2024020100], ["2024-01-31T14", "2024-02-01T00"]),
        ([2024013114.0, 2024020100.0], ["2024-01-31T14", "2024-02-01T00"]),
        ([19991231, 20240229], ["1999-12-31", "2024-02-29"]),
        # Seconds, of which one happens to spell a date.
        ([2024013114, 2024013174], ["2034-02-20T01:51:54", "2034-02-20T01:52:54"]),
    ],
)
def test_numbers_are_dates_if_most_of_them_spell_one(write, numbers, times):
    records = [{"user": "ann", "item": "hat", "time": number, "paid": 0} for number in numbers]
    log = read_impressions(write(records), Columns(**NAMES, reward="paid"))
    assert log.time.astype("M8[us]").tolist() == np.array(times, "M8[us]").tolist()


def test_na_is_no_value_among_numbers_however_many_and_a_label_among_labels(write):
    text_ = CLEAN.replace(",31,DE", ",NA,NA").replace(",,", ",40,")
    features = read_impressions(write(text_), COLUMNS).features
    np.testing.assert_array_equal(features["age"], [np.nan, np.nan, 40])
    assert text(features["land"]) == ["NA", "NA", "FR"]


def test_rounding_noise_in_a_feature_is_not_blown_up_to_a_signal(write):
    records = [r | {"age": age} for r, age in zip(RECORDS, [0.3, 0.1 + 0.2, 0.3], strict=True)]
    obs = read_impressions(write(records), COLUMNS).episodes().steps.obs
    np.testing.assert_allclose(obs["numbers"], 0, atol=1e-6)


def test_a_split_by_time_keeps_a_moment_whole_and_forgets_later_items(write):
    path = write("user,item,time,paid\na,w,1,0\nb,x,2,0\na,y,3,0\nb,z,3,0\n")
    log = read_impressions(path, Columns(**NAMES, reward="paid"))
    assert log.earliest(0.75).item.names.tolist() == ["w", "x"]
    with pytest.raises(ValueError, match="cannot be split"):
        log.earliest(0.1)


@pytest.mark.parametrize(("max_history", "truncate"), [(1, False), (3, True), (10, False)])
def test_each_state_holds_what_a_plain_loop_over_the_user_finds(write, max_history, truncate):
    rng = random.Random(max_history)
    records = [
        {"user": user, "item": rng.choice("abcde"), "time": rng.randrange(15), "paid": rng.random()}
        for user in range(12)
        for _ in range(1 + 2 * user)
    ]
    records = [record | {"slot": rng.randrange(3)} for record in rng.sample(records, len(records))]
    columns = Columns(**NAMES, reward="paid", context_features=["slot"])
    episodes = read_impressions(write(records), columns).episodes(
        max_history=max_history, truncate=truncate
    )
    slots = [record["slot"] for record in records]

    def state(seen, row):
        seen = [("abcde".index(each["item"]), each["paid"]) for each in seen]
        items, rewards = zip(*([(-1, 0)] * max_history + seen)[-max_history:], strict=True)
        return [*items, *rewards, (row["slot"] - np.mean(slots)) / np.std(slots)]

    expected = []
    for user in range(12):
        own = [record for record in records if record["user"] == user]
        own.sort(key=lambda row: (row["time"], row["item"], row["paid"]))
        states = [state([seen for seen in own if seen["time"] < row["time"]], row) for row in own]
        states.append(state(own, own[-1]))
        for i, row in enumerate(own):
            ends = [row is own[-1] and flag for flag in (not truncate, truncate)]
            expected.append([*states[i], "abcde".index(row["item"]), row["paid"], *ends])
            expected[-1] += states[i + 1]

    steps = episodes.steps
    obs, next_obs = ([o["items"], o["rewards"], o["numbers"]] for o in (steps.obs, steps.next_obs))
    found = [*obs, steps.action, steps.reward, steps.terminated, steps.truncated, *next_obs]
    np.testing.assert_allclose(np.column_stack(found), expected, atol=1e-6)
    assert (len(episodes), episodes.rows, episodes.transitions) == (12, 144, 144)
