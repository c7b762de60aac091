"""What the build does with its settings and with mistakes, on a site of one page."""

import pytest

from .helpers import build, copy_sources

LESSON = '''"""
Lesson
======

See :doc:`the front page </index>`.
"""
'''


@pytest.fixture
def folder(tmp_path):
    copy_sources(tmp_path, "docs/_ext", "docs/_web", "docs/_templates")
    (tmp_path / "gallery").mkdir()
    (tmp_path / "gallery/GALLERY_HEADER.rst").write_text("Course\n======\n")
    (tmp_path / "gallery/lesson.py").write_text(LESSON + "print(1)\n")
    (tmp_path / "docs/index.md").write_text("# Front\n\n```{toctree}\nexamples/index\n```\n")
    return tmp_path


@pytest.mark.parametrize("known", [True, False])
def test_the_site_links_to_its_addresses_when_they_are_known(folder, known):
    repository, address = 'https://example.org/a"b', "https://example.org/site"
    done = build(folder, REPOSITORY_URL=repository * known, SITE_URL=address * known)
    assert done.returncode == 0, done.stderr
    page = (folder / "html/index.html").read_text()
    assert ('href="https://example.org/a&#34;b">Source repository' in page) == known
    assert ("Source repository" in page) == known
    (notebook,) = folder.glob("html/_downloads/*/lesson.ipynb")
    link = f"[the front page]({address}/index.html)" if known else "the front page"
    assert f"See {link}." in notebook.read_text()


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("$\\nosuchcommand$", "nosuchcommand"),
        ("```{explorer} goals\n```\n\n```{explorer} frames\n```", "only one"),
        ("```{exercise} namesOf\n```", "There is no namesOf"),  # It is a helper of exercises.
        ("```{explorer} every_window\n```", "There is no every_window"),  # It is a file of four.
    ],
)
def test_a_mistake_fails_the_build(folder, text, complaint):
    (folder / "docs/page.md").write_text(f"---\norphan: true\n---\n# Page\n\n{text}\n")
    done = build(folder)
    assert done.returncode and complaint in done.stderr
