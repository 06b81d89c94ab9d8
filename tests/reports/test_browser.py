"""The pages in a real browser, at a desktop's width and a phone's."""

import shutil

import pytest

from capsule_zoo.reports.comparison import write_comparison_report

BROKEN_PICTURES = "[...document.images].filter(i => !i.complete || !i.naturalWidth).map(i => i.alt)"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Open a file, and return the page with everything that was wrong with it."""
    context = browser.new_context(offline=True)

    def opened(path):
        page, faults = context.new_page(), []
        page.on("console", lambda message: faults.append(f"console: {message.text}"))
        page.on("pageerror", lambda error: faults.append(f"error: {error}"))
        page.on("request", lambda r: r.url == path.as_uri() or faults.append(f"request: {r.url}"))
        page.goto(path.as_uri())
        faults += [f"broken: {name}" for name in page.evaluate(BROKEN_PICTURES)]
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            if page.evaluate("document.documentElement.scrollWidth") > width:
                faults.append(f"overflow: at {width}")
        return page, faults

    yield opened
    context.close()


def test_a_faulty_page_is_caught(visit, tmp_path):
    path = tmp_path / "faulty.html"
    path.write_text('<img src="gone.png" style="width:900px;display:block"><script>x()</script>')
    kinds = {fault.partition(":")[0] for fault in visit(path)[1]}
    assert kinds == {"console", "error", "request", "broken", "overflow"}


def test_a_scene_report_stands_alone_and_shows_names_as_text(visit, explained_scene, awkward_names):
    page, faults = visit(explained_scene.folder / "report.html")
    assert faults == []
    assert page.locator("b, h1 i").count() == 0
    assert page.title() == page.inner_text("h1") == "hybrid-capsnet on <i>farm.h5"
    names = [f"{key} {name}" for key, name in awkward_names.items()]
    for place in (".legend li", "#classes tbody th", "#confusion tbody th"):
        assert page.locator(place).all_inner_texts() == names
    assert page.locator("#spectra path title").all_text_contents() == [*awkward_names.values()]
    assert [picture.get_attribute("alt") for picture in page.locator("img").all()] == [
        *("False colour", "Labels", "Split", "Prediction", "Errors", "Confidence"),
        *("Unlike the training pixels", "Refined", "Errors after refining"),
        "Confidence after refining",
    ]


def test_a_phone_opens_on_the_result_and_the_verdict(visit, explained_scene):
    page, _ = visit(explained_scene.folder / "report.html")
    metrics, verdict = explained_scene.metrics, page.locator(".verdict p")
    assert page.inner_text(".figures strong") == f"{metrics['test']['overall_accuracy']:.2%}"
    assert verdict.inner_text() == metrics["leakage"]["verdict"]
    assert verdict.bounding_box()["y"] < 500


def test_an_image_report_stands_alone(visit, explained_images):
    page, faults = visit(explained_images.folder / "report.html")
    assert faults == []
    test = explained_images.metrics["test"]
    wrong = round(test["samples"] * (1 - test["overall_accuracy"]))
    assert page.locator(".gallery figure", has_text="taken for").count() == wrong


def test_a_comparison_stands_alone(visit, comparison_summary, tmp_path):
    write_comparison_report(tmp_path / "report.html", comparison_summary)
    page, faults = visit(tmp_path / "report.html")
    assert faults == []
    assert page.locator("b, img").count() == 0
    assert page.inner_text(".verdict p") == comparison_summary["verdict"]
    assert page.inner_text(".command") == comparison_summary["command"]
    assert "<img src=x> went wrong" in page.inner_text("main")
    zero, interval = (page.locator(mark).bounding_box() for mark in (".zero", ".mark"))
    assert (zero["x"] - interval["x"]) / interval["width"] == pytest.approx(0.2, abs=0.02)
