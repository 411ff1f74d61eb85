"""The code blocks and links of the Markdown pages, and the example scripts.

The gallery has MyST code cells instead of code blocks, and `make docs` executes those.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SCRIPTS = [path for path in sorted(ROOT.glob("models/*.py")) if path.stem != "cli"]


def find_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, target):
    path, _, anchor = target.partition("#")
    linked = page.parent / path if path else page
    return linked.exists() and (not anchor or anchor in find_anchors(linked))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(find_code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(find_code_blocks(page)))
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)]+)", read_prose(page))
    assert [target for target in targets if not is_valid_link(page, target)] == []


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_script_prints_results_and_saves_a_figure(script, tmp_path):
    command = [sys.executable, script, "--quick", "--output", tmp_path]
    assert subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    assert list(tmp_path.glob("*.png"))
