from pathlib import Path

import numpy as np
import pytest

from rlloop.results.curves import figure, pictures
from rlloop.results.runs import Group, Run


def group(env, label, final, seeds=2):
    curve = np.array([[10, 1, 0], [20, 2, final]], float)
    return Group(env, label, [Run(Path(), env, seed, {}, curve) for seed in range(seeds)])


def test_a_whole_suite_fits_a_page_and_a_setting_keeps_its_colour_where_another_is_missing():
    groups = [group("env00", "mppi", 2)]
    groups += [group(f"env{i:02}", name, final) for i in range(1, 21) for name, final in (("cem", 1), ("mppi", 2))]
    page = figure(groups, "eval/return", {"env00": [("best", 9), ("second", 8)]})
    width, height = page.get_size_inches()
    assert len(page.axes) == 21 and height < width
    (legend,) = page.legends
    assert [text.get_text().split()[0] for text in legend.get_texts()] == ["mppi", "cem"]
    drawn = {(line.get_ydata()[-1], line.get_color()) for axes in page.axes for line in axes.lines}
    assert drawn == {(2, "C0"), (1, "C1"), (9, "grey")}
    assert [text.get_text() for text in page.axes[0].get_legend().get_texts()] == ["best, published: 9"]


def test_more_settings_than_colours_are_told_apart():
    lines = figure([group("env", f"n={i}", i) for i in range(25)], "eval/return", {}).axes[0].lines
    assert len({(int(line.get_color()[1:]) % 10, line.get_linestyle()) for line in lines}) == 25


@pytest.mark.parametrize("envs", [1, 5])
def test_names_that_look_like_broken_formulas_are_drawn_as_text(envs):
    name = r"$\nonsense{$"
    files = pictures([group(f"{name}{i}", name, 1) for i in range(envs)], name, {f"{name}0": [(name, 1)]})
    assert files["curves.pdf"][:4] == b"%PDF" and files["curves.png"][1:4] == b"PNG"
