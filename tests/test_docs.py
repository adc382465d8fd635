"""Runs the manual's examples. A block whose first line names a file is that file; `sh` blocks are not run."""

import importlib
import re
import shlex
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, call

from rlloop.config.composition import compose
from rlloop.config.defaults import CONFIG_DIR, PLAIN
from rlloop.config.schema import PlannerConfig, parse_config
from rlloop.support.keys import dotted

PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


@pytest.mark.parametrize(
    "page", [page.stem for page in PAGES if "```bash" in page.read_text()] + ["equipment", "identification"]
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    blocks = re.findall(r"^```(python|bash|yaml)\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.M | re.S)
    assert blocks
    namespace = {}
    for language, code in blocks:
        if named := re.match(r"# (\S+\.(py|yaml))\n", code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code[named.end() :])
            importlib.invalidate_caches()
        elif language == "python":
            exec(code, namespace)
        else:
            for _, _, module, *arguments in map(shlex.split, code.splitlines()):
                is_package = hasattr(importlib.import_module(module), "__path__")
                call(importlib.import_module(f"{module}.__main__" if is_package else module), *arguments)


def test_the_reference_lists_every_key_with_its_default():
    rows = re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \|", (ROOT / "docs/config.md").read_text(), re.M)
    listed = {key: yaml.safe_load(default) for key, default in rows if "," not in default or "[" in default}
    tree = compose(["env=gym"])[0]
    tree["planner"] = {
        key: tree["planner"][key] for key in PlannerConfig.__annotations__.keys() - {"_target_", "others"}
    }
    plain = {key: PLAIN[key] if value == "auto" and key in PLAIN else value for key, value in dotted(tree).items()}
    assert listed == plain | {
        "env.kwargs": {},
        "model.kwargs": {},
        "signals.ranges": {},
        "signals.periods": {},
        "buffer.device": "${device}",
    }


@pytest.mark.parametrize("planner", sorted((CONFIG_DIR / "planner").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_planner_is_documented_and_goes_with_every_preset(planner):
    own = yaml.safe_load(planner.read_text())
    assert all(f"| `{key}` |" in (ROOT / "docs/planners.md").read_text() for key in own.keys() - {"_target_"})
    for preset in (CONFIG_DIR / "env").glob("*.yaml"):
        config = parse_config(compose([f"env={preset.stem}", f"planner={planner.stem}"])[0])
        assert config.planner.name == planner.stem and config.planner.others.keys() == own.keys() - {"_target_"}
        assert f"`{preset.stem}`" in (ROOT / "docs/config.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
