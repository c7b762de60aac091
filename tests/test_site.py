"""The site, in headless Chromium. Set TRAJSAMPLING_SITE to test one that is already built."""

import ast
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from . import runners

pytestmark = pytest.mark.xdist_group("site")


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "no Chromium: browser tests left out"
        )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    if given := os.environ.get("TRAJSAMPLING_SITE"):
        return Path(given)
    folder = tmp_path_factory.mktemp("site")
    for name in ("docs", "gallery", "benchmarks"):
        ignored = shutil.ignore_patterns("examples", "backreferences")
        shutil.copytree(runners.ROOT / name, folder / name, ignore=ignored)
    shutil.copy(runners.ROOT / "conf.py", folder)
    only = "sphinx_gallery_conf.filename_pattern=1_start"  # test_docs.py runs the others.
    subprocess.run(
        [sys.executable, "-m", "sphinx", "-qW", "-c", ".", "-D", only, "docs", "html"],
        cwd=folder,
        check=True,
    )
    return folder / "html"


@pytest.fixture
def visit(browser, site):
    """Opens pages, and fails on any console error or request that leaves the site."""
    context = browser.new_context(viewport={"width": 375, "height": 800}, offline=True)
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page, faults = context.new_page(), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    inside = site.as_uri(), "data:"
    page.on("request", lambda request: request.url.startswith(inside) or faults.append(request.url))

    def go(name):
        page.goto((site / name).as_uri())
        return page

    yield go
    context.close()
    assert faults == []


def copied(page, scope="article"):
    page.locator(f"{scope} button.copybtn").first.click()
    expect(page.locator("button.copybtn.success")).to_have_count(1)
    return page.evaluate("navigator.clipboard.readText()")


def test_every_page_fits_a_phone_and_has_no_broken_link_or_image(site, visit):
    ids, links = {}, set()
    for file in site.rglob("*.html"):
        if "_static" in file.parts:
            continue
        page = visit(file)
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, file
        ids[file] = set(page.evaluate("[...document.querySelectorAll('[id]')].map(e => e.id)"))
        links |= set(page.evaluate("[...document.links].map(a => a.href)"))
        bad = "[...document.images].filter(i => !i.naturalWidth || !(i.alt || /thumb/.test(i.src)))"
        assert page.evaluate(f"{bad}.map(i => i.src)") == []
    assert len(ids) > 50
    for link in map(urlsplit, links):
        if link.scheme == "file":
            target = Path(unquote(link.path))
            assert target.exists() and (
                not link.fragment or unquote(link.fragment) in ids[target]
            ), link


def test_search(visit):
    page = visit("search.html")
    page.goto(page.url + "?q=burn_in")
    expect(page.locator("#search-results")).to_contain_text("Anatomy of a sequence")


def test_a_copied_recipe_runs(visit):
    ((code, expected),) = runners.fences(runners.ROOT / "docs/recipes/single.md")[0]
    runners.compare(runners.execute_alone(copied(visit("recipes/single.html"))), expected, code)


def test_the_downloads_are_the_code_that_the_tests_run(site):
    for script in runners.SCRIPTS:
        (download,), (notebook,) = (
            site.glob(f"_downloads/*/{script.stem}.{end}") for end in ("py", "ipynb")
        )
        cells = json.loads(notebook.read_text())["cells"]
        code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        statements = [ast.dump(node) for node in ast.parse(script.read_text()).body[1:]]
        assert [ast.dump(node) for node in ast.parse(code).body] == statements
        assert ast.dump(ast.parse(download.read_text())) == ast.dump(ast.parse(script.read_text()))


def choose_at_random(page, rng):
    for menu in page.locator(".controls select").all():
        menu.select_option(index=rng.randrange(menu.locator("option").count()))
    for slider in page.locator(".controls input").all():
        slider.fill(str(rng.randint(0, int(slider.get_attribute("max")))))


def test_the_window_explorer_agrees_with_the_package(visit):
    page, rng, reasons = visit("explore_windows.html"), random.Random(0), set()
    assert copied(page, ".explorer").strip() == page.inner_text(".explorer pre").strip()
    for _ in range(25):
        choose_at_random(page, rng)
        code, names = page.inner_text(".explorer pre"), {}
        if "ValueError" in page.inner_text("[role=status]"):
            with pytest.raises(ValueError, match="nothing to drop"):
                runners.execute(code, names)
            continue
        runners.execute(code, names)
        anchors, cells = names["rb"].eligible_anchors().tolist(), page.locator(".storage button")
        assert cells.all_inner_texts() == names["ts"].toy.spell(names["rb"][:]).split()
        for slot in rng.sample(range(cells.count()), 5):
            cells.nth(slot).click()
            status = page.inner_text("[role=status]")
            assert ("is an anchor" in status) == (slot in anchors)
            if slot not in anchors:
                reasons.add(status.split("eligible. ")[1])
                if "divisible" in status:
                    assert names["rb"][slot]["step_count"] % 2
                continue
            window = names["batch"][anchors.index(slot)]
            for title, *shown in (
                row.split() for row in page.locator(".window tr").all_inner_texts()[2:]
            ):
                assert [int(value.replace("·", "0")) for value in shown] == window[title].tolist()
    assert len(reasons) == 4


def test_the_explorers_work_by_keyboard(visit):
    page = visit("explore_windows.html")
    page.focus("[name=learn_length]")
    page.keyboard.press("ArrowRight")
    assert "4, burn_in" in page.inner_text(".explorer pre")
    page.focus("[name=short_sequence]")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".storage button").nth(1)).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".storage button").nth(1)).to_be_focused()


def test_the_distribution_explorer_agrees_with_the_package(visit):
    page, rng = visit("explore_distributions.html"), random.Random(0)
    for _ in range(10):
        choose_at_random(page, rng)
        runners.execute(page.inner_text(".explorer pre"), names := {})
        sampler, series = names["sampler"], []
        for chart in page.locator(".charts svg").all():
            _, sampled, exact = (
                part.split(". ")[0].rstrip(".")
                for part in chart.get_attribute("aria-label").split(": ")
            )
            series.append(json.loads(f"[{exact}]"))
            assert json.loads(f"[{sampled}]") == pytest.approx(series[-1], abs=0.06)
            assert chart.locator("rect").count() == len(series[-1])
        weights = [sampler.continuation_probability**k for k in range(sampler.max_future + 1)]
        assert series[0] == pytest.approx([w / sum(weights) for w in weights], abs=1e-3)
        assert len(series[1]) == names["batch"].shape[1]
