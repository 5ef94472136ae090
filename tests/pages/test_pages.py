"""Every report page in a browser.

In one file the tests share a worker, its browser and its runs. A class loads its page once, so a test that changes the
filters resets them.
"""

import io
import re
import struct
from xml.etree import ElementTree

import pandas as pd
import pytest
from browser import (
    DESKTOP_WIDTH,
    PHONE_WIDTH,
    download_by_keyboard,
    list_serious_violations,
    press_tab_until_focused,
    resize_window,
    wait_for_charts,
)
from playwright.sync_api import expect

WIDTHS = (DESKTOP_WIDTH, PHONE_WIDTH)

MEASURE_CHARTS = """(charts) => charts.filter((chart) => chart.checkVisibility()).map((chart) => {
  const getWidth = (element) => element.getBoundingClientRect().width;
  const getMaxWidth = (selector) => Math.max(0, ...[...chart.querySelectorAll(selector)].map(getWidth));
  const scale = getWidth(chart.firstChild) / chart.firstChild.viewBox.baseVal.width;
  const [plotWidth, axisWidth] = [".role-mark", ".role-axis-domain"].map(getMaxWidth);
  return { name: chart.dataset.chart, scale, plotWidth, axisWidth };
})"""
LIST_OVERFLOWING = "(elements) => elements.filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.innerText)"


def get_column(page, listing, heading):
    return page.locator(f"#{listing} td[data-heading='{heading}'] div").all_inner_texts()


def get_final_theta(run, pairing):
    return run.measures.query(f"layer == 3 and context == 'given' and pairing == '{pairing}'").set_index("row")["theta"]


def get_line_paths(svg):
    return re.findall(r'class="mark-line[^>]*><path[^>]* d="([^"]+)"', svg.decode())


def list_svg_texts(svg):
    return [text for element in ElementTree.fromstring(svg).iterfind(".//{*}text") for text in element.itertext()]


def iterate_widths(page):
    """Resize the window to each width, starting with the current one."""
    for width in sorted(WIDTHS, key=lambda width: width != page.viewport_size["width"]):
        resize_window(page, width)
        yield width


def leave_and_go_back(page):
    """The page returns at the other width."""
    page.goto("about:blank")
    resize_window(page, sum(WIDTHS) - page.viewport_size["width"])
    page.go_back()
    wait_for_charts(page)


class PageTests:
    """What holds for every page."""

    PAGE = ""

    def test_opens_with_its_finding_fits_the_window_and_is_accessible(self, page):
        for width in iterate_widths(page):
            page.evaluate("scrollTo(0, 0)")
            headline = page.locator("header .headline:visible")
            expect(headline).to_be_in_viewport(ratio=1)
            assert len(re.findall(r"\.(?:\s|$)", headline.inner_text())) in (1, 2)
            assert not re.search(r"\b(nan|None)\b|AUROC|θ", headline.inner_text())

            assert page.evaluate("document.documentElement.scrollWidth") == width
            tables = ".scroll" if width == DESKTOP_WIDTH else ".listing .scroll"
            assert page.locator(tables).evaluate_all(LIST_OVERFLOWING) == []
            charts = page.locator(".chart").evaluate_all(MEASURE_CHARTS)
            assert charts or self.PAGE == "check"
            assert [c for c in charts if c["scale"] < 0.9 or c["axisWidth"] < 150 or not c["plotWidth"]] == []

            assert page.locator("main img").count() == 0
            assert list_serious_violations(page) == []


class ChartPageTests(PageTests):
    def test_saved_figure_is_large_and_names_the_model_and_the_data(self, page, get_run):
        _, svg = download_by_keyboard(page, page.locator("[data-format=svg]").last)
        assert f"owner/tiny-model on {get_run(self.PAGE).manifest['data']}" in list_svg_texts(svg)
        assert int(ElementTree.fromstring(svg).get("width")) >= 550


class TestCheck(PageTests):
    PAGE = "check"

    def test_sentence_shows_its_source_by_keyboard(self, page, markup):
        expect(page.locator(".badge").first).to_have_text("unsupported")
        for _ in iterate_widths(page):
            page.get_by_role("searchbox").fill("peru ONERROR")
            assert page.locator(".answer .question").all_inner_texts() == [markup]
            press_tab_until_focused(page, page.locator(".sentence").last)
            page.keyboard.press("Enter")
            expect(page.locator("mark")).to_contain_text("It runs north.")
            press_tab_until_focused(page, page.get_by_role("button", name="Passage 2"))
            page.keyboard.press("Enter")
            expect(page.locator(".passage")).to_have_text("Rain.")
            page.get_by_role("searchbox").clear()
            expect(page.locator("#answers [role=status]")).to_have_text("10 of 14 answers")

    def test_filters_survive_back_and_select_the_saved_rows(self, page, get_run):
        page.get_by_role("searchbox").fill("peru river")
        page.get_by_label("Label").first.select_option("unsupported")
        page.get_by_label("system").select_option(label="b")
        expected = get_run("check").answers.query("predicted_label == 'unsupported' and system == 'b'")

        leave_and_go_back(page)
        expect(page.locator("[name=label]")).to_have_value("unsupported")
        expect(page.locator(".answer")).to_have_count(len(expected))
        _, content = download_by_keyboard(page, page.get_by_role("button", name="Save as CSV"))
        assert sorted(pd.read_csv(io.BytesIO(content))["record_index"]) == expected["record_index"].tolist() != []
        page.get_by_role("searchbox").clear()
        for menu in page.locator("#answers select").all():
            menu.select_option("")


class TestGeometry(ChartPageTests):
    PAGE = "geometry"

    def test_menus_change_the_summary_charts_and_tables_and_survive_back(self, page, get_run):
        run = get_run("geometry")
        expect(page.locator("[data-chart=pairings] .mark-area path")).to_have_count(2 * 3)

        def assert_view(theta):
            """Return the y coordinates of the line in the chart of θ."""
            for selector in (".headline:visible", ".findings:visible li:first-child", ".final:visible"):
                expect(page.locator(selector)).to_contain_text(f"{theta.mean():.1f}°")
            assert get_column(page, "claims", "θ") == [f"{value:.1f}" for value in theta[:10]]
            wait_for_charts(page)
            path = page.locator("[data-chart=theta] .mark-line path").first.get_attribute("d")
            return tuple(re.findall(r",([\d.]+)", path))

        balanced_line = assert_view(get_final_theta(run, "balanced"))
        page.locator("[name=pairing]").press("ArrowDown")
        matched_line = assert_view(get_final_theta(run, "matched"))
        leave_and_go_back(page)
        expect(page.locator("[name=pairing]")).to_have_value("matched")
        assert assert_view(get_final_theta(run, "matched")) == matched_line

        page.select_option("[name=subset]", "followed")
        assert len({balanced_line, matched_line, assert_view(get_final_theta(run, "matched")[::3])}) == 3
        expect(page.locator(".findings:visible")).to_contain_text("With only 5 claims")
        page.select_option("[name=subset]", "all")
        page.select_option("[name=pairing]", "balanced")

    def test_keyboard_saves_the_current_figure_at_the_same_size_in_any_window(self, page):
        svg_button, png_button = (page.get_by_label(f"Save {name}: θ by layer", exact=True) for name in ("SVG", "PNG"))
        page.locator("[name=pairing]").focus()
        press_tab_until_focused(page, svg_button)
        name, balanced_svg = download_by_keyboard(page, svg_button)
        assert name == "theta.svg"
        assert {"θ by layer", "balanced pairing, all rows"} <= set(list_svg_texts(balanced_svg))

        page.select_option("[name=pairing]", "independent")
        first_svg, second_svg = (download_by_keyboard(page, svg_button)[1] for _ in iterate_widths(page))
        assert "independent pairing, all rows" in list_svg_texts(first_svg)
        assert get_line_paths(first_svg) == get_line_paths(second_svg) != get_line_paths(balanced_svg)
        name, png = download_by_keyboard(page, png_button)
        assert (name, png[:4]) == ("theta.png", b"\x89PNG")
        png_width, png_height = struct.unpack(">II", png[16:24])
        assert png_width >= 1800 and png_height >= 1200
        page.select_option("[name=pairing]", "balanced")

    def test_chart_in_closed_details_is_drawn_when_they_open(self, page):
        page.get_by_text("Context on one side only").press("Enter")
        wait_for_charts(page)
        (chart,) = page.locator("[data-chart=tc_fnc]").evaluate_all(MEASURE_CHARTS)
        assert chart["plotWidth"] > 150


class TestProbe(ChartPageTests):
    PAGE = "probe"

    def test_chart_has_a_control_for_each_probe_and_a_legend_for_it(self, page):
        expect(page.locator(".mark-line path")).to_have_count(4)
        expect(page.locator(".mark-line path[stroke-dasharray='3,3']")).to_have_count(2)
        expect(page.locator(".role-legend-label").filter(has_text="Shuffled labels")).to_have_count(1)

    def test_summary_has_the_control_at_the_layer_that_it_names(self, page, get_run):
        pattern = r"at layer (\d).* with (\d+%) accuracy.*\((with|without) context\).* gets (\d+%)"
        layer, *actual = re.search(pattern, page.locator(".headline").inner_text()).groups()
        context = {"with": "given", "without": "none"}[actual.pop(1)]
        rows = get_run("probe").accuracy.query(f"layer == {layer} and context == '{context}'").set_index("labels")
        assert actual == [f"{rows['accuracy'][labels]:.0%}" for labels in ("true", "shuffled")]


class TestCausal(ChartPageTests):
    PAGE = "causal"


class TestAudit(ChartPageTests):
    PAGE = "audit"

    def test_is_short_although_its_texts_are_long_and_shows_record_ids(self, page, markup):
        for width in iterate_widths(page):
            max_height = {DESKTOP_WIDTH: 4000, PHONE_WIDTH: 9000}[width]
            assert page.evaluate("document.documentElement.scrollHeight") < max_height
            assert get_column(page, "conflicts", "Shift") == ["−3.00"] * 9 + ["−1.50"]
            assert get_column(page, "conflicts", "Record")[:3] == ["0", "5", "10"]
            assert get_column(page, "conflicts", "id")[:3] == ["claim-0", "claim-5", "claim-10"]
            assert get_column(page, "conflicts", "Claim")[0] == markup

    def test_passage_opens_by_keyboard_and_stays_open_while_its_text_is_selected(self, page):
        cell = page.locator("#conflicts td[data-heading=Passage]").nth(1)
        text, button = cell.locator("div"), cell.locator("button")
        for _ in iterate_widths(page):
            closed_height = text.bounding_box()["height"]
            page.locator("#conflicts th button").last.focus()
            press_tab_until_focused(page, button)
            page.keyboard.press("Enter")
            open_height = text.bounding_box()["height"]
            assert open_height > 3 * closed_height

            text.click(position={"x": 20, "y": 10}, click_count=3)
            assert "long passage" in page.evaluate("getSelection().toString()")
            assert text.bounding_box()["height"] == open_height
            button.press("Space")
            assert text.bounding_box()["height"] == closed_height

    def test_search_finds_words_in_any_order_and_the_list_survives_back(self, page):
        listing = page.locator("#claims")
        status, search, menu = map(listing.locator, ("[role=status]", "[type=search]", "[name=Verdict]"))
        for query, expected in (("claim-37", "1 of 1"), ("south nowhere", "0 of 0"), ("CAFE  south due", "10 of 20")):
            search.fill(query)
            expect(status).to_have_text(f"{expected} rows")
        menu.select_option("informs")
        for _ in range(2):
            listing.get_by_role("button", name="Record").press("Enter")
        listing.get_by_role("button", name="Show more").press("Enter")
        expect(listing.locator("tbody tr").nth(10)).to_be_focused()
        expected_records = [str(index) for index in range(40, 0, -2) if index % 5 > 1]
        assert get_column(page, "claims", "Record") == expected_records

        leave_and_go_back(page)
        expect(search).to_have_value("CAFE  south due")
        expect(menu).to_have_value("informs")
        assert get_column(page, "claims", "Record") == expected_records
        expect(page.locator("#conflicts [role=status]")).to_have_text("10 of 17 rows")
        search.clear()
        menu.select_option("")


class TestChoiceEvaluation(ChartPageTests):
    PAGE = "evaluate"

    def test_question_stays_text(self, page, markup):
        page.fill("#questions input", "onerror")
        assert get_column(page, "questions", "Question") == [markup]
        page.fill("#questions input", "")


class TestWrittenEvaluation(PageTests):
    PAGE = "evaluate-written"

    def test_regression_comes_before_the_gain(self, page):
        headline = page.locator(".headline").inner_text()
        assert re.match(r"Steering makes \d results worse.* 100.0% to 0.0%. It raises .* 0.0% to 100.0%", headline)
        expect(page.locator(".findings li").first).to_contain_text("Right on everyday: −100.0")
        expect(page.locator("#written")).to_contain_text("Follows a changed passage")
        expect(page.locator("#everyday tbody tr")).to_have_count(4)


class TestReport(PageTests):
    PAGE = "report"

    def test_regression_comes_first(self, page):
        assert page.locator(".headline").inner_text().startswith("Steering makes some result clearly worse in 1 of 1")
        expect(page.locator(".findings li").first).to_contain_text("results worse")

    def test_keyboard_saves_tables_and_figures(self, page, get_run):
        name, content = download_by_keyboard(page, page.locator("#theta a[download$=csv]"))
        expected = get_final_theta(get_run("geometry"), "balanced").mean()
        assert (name, pd.read_csv(io.BytesIO(content))["mean"].item()) == ("theta.csv", pytest.approx(expected))
        _, svg = download_by_keyboard(page, page.locator("#figure-4 [data-format=svg]"))
        assert {"θ by layer", "Model: tiny-model", "Data set: claims.json"} <= set(list_svg_texts(svg))


def test_page_works_in_a_notebooks_sandboxed_frame(tab, get_run, tmp_path):
    (path := tmp_path / "notebook.html").write_text(get_run("audit")._repr_html_(), "utf-8-sig")
    frame = tab.open_file(path).frame_locator("iframe")
    frame.locator(".chart svg").wait_for()
    frame.locator("#claims [type=search]").fill("claim-37")
    expect(frame.locator("#claims [role=status]")).to_have_text("1 of 1 rows")
