"""The examples, and the code in the README and in docs/."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import matplotlib
import pytest

from markov_l2o import cli

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_passes_its_own_checks(example, monkeypatch):
    assert "assert " in example.read_text("utf-8")
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_code_on_a_page_runs(page, monkeypatch):
    """Python blocks share their names. A block that starts with `# FILE.py` is also saved under that name."""
    names = {"__name__": "manual"}
    for language, code in re.findall(r"```(python|console)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            if file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code, "utf-8")
            exec(compile(code, str(page), "exec"), names)
        for line in re.findall(r"^\$ (markov-l2o .*)", code, re.MULTILINE):
            monkeypatch.setattr(sys, "argv", shlex.split(line))
            with pytest.raises(SystemExit) as exit:
                cli.main()
            assert exit.value.code == 0
