"""A table as people save it gives the clean one's rows, or a message that names the cause."""

from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pytest

from rlloop import ReplayBuffer, UserError
from rlloop.data import columns
from rlloop.data.signals import Signals
from rlloop.data.tables import Table

START, HEADER = datetime(2026, 3, 2, 23, 57), ["time", "Level (m)", "Flow", "mode"]


def rows(count=40, date="%Y-%m-%dT%H:%M:%S"):
    return [
        [(START + timedelta(seconds=10 * i)).strftime(date), f"{1200.5 + i / 4:.2f}", f"{-(i % 7) / 2:.2f}", "AUTO"]
        for i in range(count)
    ]


def write(body=None, name="log.csv", separator=",", header=HEADER, title="", **more):
    lines = [separator.join(row) for row in (header, *(rows() if body is None else body))]
    Path(name).write_text(title + "\n".join(lines) + "\n", **more)
    return name


def table(*sources, outputs=("Level (m)",), **more):
    named = dict.fromkeys(("reward", "episode", "terminated")) | {"time": "time"} | more
    return Table(sources, Signals(list(outputs), [], [], ["Flow"], **named))


def seen(*sources, **more):
    log = table(*sources, **more).log
    return log.obs.tolist(), log.actions.tolist(), log.ages.tolist(), log.total, log.sample_time


def commas(body):
    return [[cell.replace(".", ",") for cell in row] for row in body]


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Trend")
    for row in (["Unit 3"], [], HEADER, *([datetime.fromisoformat(a), float(b), float(c), d] for a, b, c, d in rows())):
        sheet.append(row)
    book.save("log.xlsx")
    return "log.xlsx"


def parquet():
    duckdb.read_csv(write(name="source.csv")).write_parquet("log.parquet")
    return "log.parquet"


@pytest.mark.parametrize(
    "saved",
    [
        lambda: write(name="a[1].tsv", separator="\t"),
        lambda: write(commas(rows()), separator=";"),
        lambda: write([[f'"{cell}"' for cell in row] for row in commas(rows())]),
        lambda: write([[a, f'"{float(b):,}"', c, d] for a, b, c, d in rows()]),
        lambda: write([[a, f"1.{b[1:]}", c, d] for a, b, c, d in commas(rows())], separator=";"),
        lambda: write(encoding="utf-8-sig", newline="\r\n"),
        lambda: write(encoding="utf-16"),
        lambda: write(header=[*HEADER[:3], "°C"], encoding="cp1252"),
        lambda: write(title="Unit 3, exported\n\n"),
        lambda: write(commas(rows()), separator=";", title="Unit 3;;;\n;;;\n"),
        lambda: write([*rows()[:9], [""], ["", "", "", ""], *rows()[9:], [""]]),
        lambda: write(separator=", ", header=[name.upper() for name in HEADER]),
        lambda: write(rows()[::-1]),
        *(
            lambda date=date: write(rows(date=date))
            for date in ("%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S", "%d-%b-%y %H:%M:%S")
        ),
        lambda: write(rows(date="%Y-%m-%d %H:%M:%S+01:00")),
        lambda: write([[str(10 * i), *row[1:]] for i, row in enumerate(rows())]),
        lambda: write([[f"{46083.5 + i / 8640:.8f}", *row[1:]] for i, row in enumerate(rows())]),
        lambda: write([[str(1772431200000 + 10_000 * i), *row[1:]] for i, row in enumerate(rows())]),
        lambda: write([[str(10**9 * (1772431200 + 10 * i)), *row[1:]] for i, row in enumerate(rows())]),
        lambda: write([[f"{10_000 * i} ms", *row[1:]] for i, row in enumerate(rows())]),
        lambda: write([[f"{a} UTC", f"{b} m", f"{c}%", d] for a, b, c, d in rows()]),
        lambda: write([[f"{10 * i},0", *row[1:3], "1,5"] for i, row in enumerate(commas(rows()))], separator=";"),
        lambda: write(title="Exported by the historian\n" * 102),
        lambda: write([[*row[:3], "AUTO" + "\r" * (i % 2)] for i, row in enumerate(rows())]),
        lambda: write([*rows()[:30], *rows()[5:], *rows()[10:]]),
        lambda: write([[a, "".join(chr(ord(x) + 0xFEE0) for x in b), c, d] for a, b, c, d in rows()], encoding="utf-8"),
        workbook,
        parquet,
    ],
)
def test_every_way_of_saving_gives_the_clean_rows(saved):
    clean = seen(write(name="clean.csv"))
    assert clean[0][1] == [1200.75] and clean[2:] == (list(range(40)), 40, 10)
    assert seen(saved()) == clean


def test_other_layouts_give_the_clean_rows():
    clean = seen(write(name="clean.csv"))
    apart = [[*row[0].split(), *row[1:]] for row in rows(date="%d.%m.%Y %H:%M:%S")]
    assert seen(write(apart, header=["date", "clock", *HEADER[1:]]), time=["date", "clock"]) == clean
    assert seen(write(header=["", *HEADER[1:]]), time="") == clean
    changes = [[row[0], tag, row[i]] for i, tag in ((2, "Flow"), (1, "Level (m)")) for row in rows()]
    assert seen(write(changes, header=["time", "tag", "state"]), tag="tag", value="state") == clean


def test_a_value_holds_until_its_next_change():
    changes = [[row[0], "Level (m)", row[1]] for row in rows()] + [[row[0], "Flow", row[2]] for row in rows()[::4]]
    actions = seen(write(changes, header=["time", "tag", "state"]), tag="tag", value="state")[1]
    assert actions == [[float(rows()[i - i % 4][2])] for i in range(40)]


def test_a_quote_is_read_however_late_it_comes():
    body = [[str(i), '"a, b"' if i > 25_000 else "a", "9", f"{i % 500}", f"{i % 7}"] for i in range(30_000)]
    found = table(write(body, header=["time", "mode", "other", *HEADER[1:3]]), ranges={"Level (m)": [0, 500]})
    assert columns.read_columns(found.paths[0], ["Flow"]).cells["Flow"] == [row[4] for row in body]


def test_a_sample_time_finer_than_the_stamps_is_found():
    assert seen(write([[str(int(2.5 * i)), *row[1:]] for i, row in enumerate(rows(81))]))[4] == 2.5


def test_points_that_group_thousands_follow_the_files_decimal_commas():
    body = [[a, f"{990 + i:,}".replace(",", "."), c, d] for i, (a, _, c, d) in enumerate(commas(rows()))]
    assert seen(write(body, separator=";"))[0] == [[990 + i] for i in range(40)]


def test_gaps_and_bad_cells_split_the_log_and_are_counted():
    body = rows(80)
    body[10][1], body[30][2], body[32][0], body[5][3] = "Bad", "", "never", ""
    body[60][0] = (START + timedelta(seconds=604)).isoformat()  # late, but by less than half a step
    log, buffer = table(write(body[:50] + body[53:])), ReplayBuffer(80, 1, 1)
    left_out = [
        {"file": "log.csv", "rows": [row, row], "column": column, "cause": "is no number"}
        for row, column in ((11, "Level (m)"), (31, "Flow"), (33, "time"))
    ]
    assert log.counts() == {"rows_used": 73, "rows_dropped": 4, "segments": 4, "left_out": left_out}
    with pytest.warns(UserWarning, match="4 row.* left out.* 4 segment"):
        log.fill(buffer, *log.spaces()[:2])
    assert [len(episode.actions) for episode in buffer.episodes()] == [29, 16, 26]
    assert buffer._next_missing[:71].nonzero()[:, 0].tolist() == [9, 10]  # no step is learned from the filled cell
    assert (buffer.next_states[:71] - buffer.states[:71] == 0.25).all()


@pytest.mark.filterwarnings("error")
def test_files_episodes_rewards_and_ends():
    for name, some in (("a.csv", rows(80)[:40]), ("b.csv", rows(80)[40:])):
        body = [[*row[:3], "ab"[i >= 15], str(i), str(i == 29)] for i, row in enumerate(some)]
        write(body, name, header=[*HEADER, "pay", "over"])
    named = {"episode": "mode", "reward": "pay", "terminated": "over"}
    assert seen("*.csv", **named) == seen("a.csv", "b.csv", **named)
    log, buffer = table("*.csv", **named), ReplayBuffer(80, 1, 1)
    log.fill(buffer, *log.spaces()[:2])
    episodes = [(len(e.actions), e.terminated, e.rewards[-1].item()) for e in buffer.episodes()]
    assert episodes == [(14, False, 13), (15, True, 29), (9, False, 38)] * 2


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (lambda: write(header=["time", "Levl (m)", "Flow", "mode"]), r"no column Level \(m\); it has Levl"),
        (lambda: write(header=["time", "Level (m)", "Flow", "Flow"]), "2 columns named Flow"),
        (lambda: write([[a, b, "1", d] for a, b, _, d in rows()]), "Flow never moves"),
        (lambda: write([[a, d, c, d] for a, _, c, d in rows()]), "holds no number.*AUTO"),
        (lambda: write([[a, "1,250", c[:2], d] for a, _, c, d in rows()], separator=";"), "decimals or thousands"),
        (lambda: write(rows(date="%d/%m/%Y %H:%M")), "repeat the time"),
        (lambda: write(rows(date="day %j")), "must be seconds or dates"),
        (lambda: write([[str(i), *row] for i, row in enumerate(rows())]), "row 1 .* has 5 cells"),
        (lambda: write([*rows()[:9], [*rows()[9][:3], "on, then off"], *rows()[10:]]), "row 10 .* has 5 cells"),
        (lambda: write([[a, b + " mk"[i % 2 + 1], c, d] for i, (a, b, c, d) in enumerate(rows())]), "one unit"),
        (lambda: write(name="log.xlsx"), "is no workbook"),
        (lambda: write(rows(9)), "it needs 20"),
        (lambda: write([]), "holds no number"),
        (lambda: write(name="log.parquet"), "cannot be read"),
        (lambda: "absent.csv", "no table at"),
    ],
)
def test_what_cannot_be_read_is_named(saved, words):
    with pytest.raises(UserError, match=f"dataset=.*{words}"):
        seen(saved())


def test_an_error_code_is_no_reward_and_a_bonus_is():
    body = [[*row, {10: "-9999", 20: "1000"}.get(i, str(i % 5))] for i, row in enumerate(rows())]
    log = table(write(body, header=[*HEADER, "pay"]), reward="pay").log
    assert (log.rewards.min(), log.rewards.max(), log.left_out[0]["rows"]) == (0, 1000, [11, 11])


def test_the_limit_on_rows(monkeypatch):
    monkeypatch.setattr(columns, "MAX_ROWS", 39)
    with pytest.raises(UserError, match="over 39 rows"):
        seen(write())


def test_an_action_outside_its_bounds_is_named_by_its_row():
    log = table(write())
    space = log.spaces()[0]
    with pytest.raises(UserError, match=r"\[-2.5\] in row 6"):
        log.fill(ReplayBuffer(80, 1, 1), space, type(space)(np.float32([-2]), np.float32([0])))
