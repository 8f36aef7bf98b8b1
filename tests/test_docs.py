"""The examples in the docs run, alone and on two ranks."""

import contextlib
import re

import pytest

from tests.support.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def run_examples(folder):
    # From a file, because tf.function reads its source.
    with contextlib.chdir(folder):
        exec(compile((folder / "examples.py").read_text(), folder / "examples.py", "exec"), {})


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
def test_examples_run(ranks, page, count, tmp_path):
    (tmp_path / "examples.py").write_text(examples(page))
    assert ranks(count).errors(run_examples, tmp_path) == ["no error"] * count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
