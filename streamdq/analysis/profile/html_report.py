"""Renders a profile as one HTML page, with no scripts or external resources.

The page is built as an element tree, whose serializer escapes all text, so that data cannot inject markup.
"""

from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, tostring

from streamdq.analysis.profile import formatting
from streamdq.analysis.profile.formatting import Measure
from streamdq.analysis.profile.model import MAX_DISPLAYED_TOP_VALUES, FieldProfile, Profile
from streamdq.core.text import escape_unprintable

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_CHART_HEIGHT = 100


def render_html_report(profile: Profile) -> str:
    html = Element("html", lang="en")
    head, title = _add_element(html, "head"), f"Profile of {profile.source}"
    _add_element(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _CONTENT_SECURITY_POLICY})
    _add_element(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add_element(head, "title", title)
    _add_element(head, "style").text = files(__package__).joinpath("page.css").read_text()
    main = _add_element(_add_element(html, "body"), "main")
    _add_element(main, "h1", title)
    _add_definition_list(main, formatting.summarize_source(profile))
    for warning in formatting.format_warnings(profile):
        _add_element(main, "p", warning, class_="remark")
    charts = _add_element(main, "div", class_="charts")
    for measure in formatting.get_source_measures(profile):
        _add_histogram(charts, measure)
    if fields := [*profile.fields.values(), *profile.envelope.values()]:
        _add_overview_table(main, fields)
    for field_index, field in enumerate(fields):
        _add_field_card(_add_element(main, "section", id=f"field-{field_index}"), field)
    return "<!doctype html>\n" + tostring(html, encoding="unicode", method="html") + "\n"


def _add_element(parent: Element, tag: str, text: str = "", **attributes: object) -> Element:
    element = SubElement(parent, tag, {name.rstrip("_"): str(value) for name, value in attributes.items()})
    element.text = escape_unprintable(text)
    return element


def _add_definition_list(parent: Element, items: list[tuple[str, str]]) -> None:
    definition_list = _add_element(parent, "dl")
    for name, text in items:
        pair = _add_element(definition_list, "div")
        _add_element(pair, "dt", name)
        _add_element(pair, "dd", text)


def _add_overview_table(parent: Element, fields: list[FieldProfile]) -> None:
    table = _add_element(_add_element(parent, "div", class_="overview"), "table")
    header_row = _add_element(_add_element(table, "thead"), "tr")
    for column_title in ("Field", "Type", "Present", "Missing", "Null", "Distinct", "Range"):
        _add_element(header_row, "th", column_title, scope="col")
    body = _add_element(table, "tbody")
    for field_index, field in enumerate(fields):
        row = _add_element(body, "tr")
        _add_element(_add_element(row, "th", scope="row"), "a", field.path.text, href=f"#field-{field_index}")
        _add_element(row, "td", formatting.format_type_name(field) + ", mixed" * bool(field.type_mismatch_count))
        _add_bar(_add_element(row, "td"), field.present_count / (field.places or 1))
        for rate in (field.missing_rate, field.null_rate):
            _add_element(row, "td", formatting.format_percent(rate) if rate else "")
        _add_element(row, "td", formatting.format_distinct_count(field))
        if measures := formatting.get_field_measures(field):
            _add_element(row, "td", "length " * (measures[0].name == "Length") + measures[0].formatted_range)
        else:
            _add_element(row, "td", "sensitive" if field.sensitive else "")


def _add_field_card(section: Element, field: FieldProfile) -> None:
    _add_element(_add_element(section, "h2", field.path.text), "small", formatting.format_type_name(field))
    summary_items = [
        ("Types seen", formatting.format_type_counts(field)),
        ("Missing", f"{field.missing:,} ({formatting.format_percent(field.missing_rate)})"),
        ("Null", f"{field.null:,} ({formatting.format_percent(field.null_rate)})"),
        ("Distinct", formatting.format_distinct_count(field) + ", no repeats" * field.unique),
    ]
    summary_items += formatting.describe_ordering(field)
    if field.numbers and field.type in ("integer", "number"):
        summary_items += [("Mean", formatting.format_number(field.numbers.mean))]
        summary_items += [("Negative", f"{field.numbers.negative:,}"), ("Zero", f"{field.numbers.zero:,}")]
    _add_definition_list(section, [(name, text) for name, text in summary_items if text])
    if omission_reason := formatting.get_omission_reason(field):
        _add_element(section, "p", omission_reason, class_="remark")
    charts = _add_element(section, "div", class_="charts")
    if field.top:
        _add_top_values(_add_element(charts, "figure"), field)
    for measure in formatting.get_field_measures(field):
        _add_histogram(charts, measure)


def _add_top_values(figure: Element, field: FieldProfile) -> None:
    is_ranked = formatting.should_show_top_values(field)
    _add_element(figure, "figcaption", "Most common" + " (at least)" * (not field.exact) if is_ranked else "Examples")
    table = _add_element(figure, "table", class_="top")
    for value, count in field.top[: MAX_DISPLAYED_TOP_VALUES if is_ranked else 3]:
        row = _add_element(table, "tr")
        _add_element(row, "td", formatting.format_value(value, 100))
        if is_ranked:
            _add_bar(_add_element(row, "td"), count / field.present_count)
            _add_element(row, "td", f"{count:,}")


def _add_bar(cell: Element, fraction: float) -> None:
    bar = _add_element(cell, "div", class_="bar", title=formatting.format_percent(fraction))
    _add_element(bar, "div", style=f"width:{100 * fraction:.1f}%")


def _add_histogram(parent: Element, measure: Measure) -> None:
    figure, bins = _add_element(parent, "figure"), measure.distribution.histogram
    _add_element(figure, "figcaption", measure.name + " (estimated)" * (not measure.distribution.exact))
    if len(bins) == 1:
        _add_element(figure, "p", "Always " * (bins[0].low == bins[0].high) + measure.formatted_range)
        return
    view_box = f"0 0 {10 * len(bins)} {_CHART_HEIGHT}"
    chart = _add_element(figure, "svg", viewBox=view_box, preserveAspectRatio="none", role="img")
    chart.set("aria-label", f"Histogram, {measure.formatted_range}")
    max_bin_count = max(histogram_bin.value_count for histogram_bin in bins)
    for bin_index, (low, high, count) in enumerate(bins):
        height = max(round(_CHART_HEIGHT * count / max_bin_count, 1), 1.5 * bool(count))
        bar = _add_element(chart, "g")
        _add_element(bar, "title", f"{' to '.join(dict.fromkeys(map(measure.formatter, (low, high))))}: {count:,}")
        _add_element(bar, "rect", x=10 * bin_index, width=10, height=_CHART_HEIGHT, class_="target")
        _add_element(bar, "rect", x=10 * bin_index + 0.5, y=f"{_CHART_HEIGHT - height:.1f}", width=9, height=height)
    # The outer bins include the tails, so the axis labels are bin edges, not the minimum and maximum.
    axis = _add_element(figure, "div", class_="axis")
    low_label_prefix = "" if bins[0].low == bins[0].high else "≤ "
    high_label_prefix = "" if bins[-1].low == bins[-1].high else "≥ "
    _add_element(axis, "span", low_label_prefix + measure.formatter(bins[0].high))
    _add_element(axis, "span", high_label_prefix + measure.formatter(bins[-1].low))
    summary = measure.formatted_range
    if measure.formatter is not formatting.format_timestamp_to_second:
        summary += f" · {measure.format_percentiles(1, 25, 50, 75, 99)}"
    _add_element(figure, "p", summary)
