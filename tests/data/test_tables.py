"""A table as people save it gives the clean one's rows, or a message that names the cause."""

from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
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
        parquet,
    ],
)
def test_every_way_of_saving_gives_the_clean_rows(saved):
    clean = seen(write(name="clean.csv"))
    assert clean[0][1] == [1200.75] and clean[2:] == (list(range(40)), 40, 10)
    assert seen(saved()) == clean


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
        (lambda: write(rows(9)), "it needs 20"),
        (lambda: write([]), "holds no number"),
        (lambda: write(name="log.parquet"), "cannot be read"),
        (lambda: "absent.csv", "no table at"),
    ],
)
def test_what_cannot_be_read_is_named(saved, words):
    with pytest.raises(UserError, match=f"dataset=.*{words}"):
        seen(saved())


def test_the_limit_on_rows(monkeypatch):
    monkeypatch.setattr(columns, "MAX_ROWS", 39)
    with pytest.raises(UserError, match="over 39 rows"):
        seen(write())


def test_an_action_outside_its_bounds_is_named_by_its_row():
    log = table(write())
    space = log.spaces()[0]
    with pytest.raises(UserError, match=r"\[-2.5\] in row 6"):
        log.fill(ReplayBuffer(80, 1, 1), space, type(space)(np.float32([-2]), np.float32([0])))
