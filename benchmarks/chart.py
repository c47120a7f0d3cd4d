"""Rates as a bar chart in SVG, for the docs."""

from collections.abc import Mapping

_ROW_HEIGHT_PX, _LEFT_MARGIN_PX, _MAX_BAR_WIDTH_PX, _CHART_WIDTH_PX = 26, 160, 480, 720


def render_bar_chart(sections: Mapping[str, Mapping[str, float]]) -> str:
    """`sections` maps each heading to the records per second of each implementation."""
    scale = _MAX_BAR_WIDTH_PX / max(rate for rates in sections.values() for rate in rates.values())
    svg_elements, y_px = [], 0
    for heading, rates in sections.items():
        y_px += _ROW_HEIGHT_PX + 6
        svg_elements.append(f'<text x="12" y="{y_px}" font-weight="bold">{heading}</text>')
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y_px += _ROW_HEIGHT_PX
            bar_width_px = rate * scale
            color = "#4f56e8" if name.startswith("streamdq") else "#aab0bd"
            svg_elements += [
                f'<text x="{_LEFT_MARGIN_PX - 10}" y="{y_px}" text-anchor="end">{name}</text>',
                f'<rect x="{_LEFT_MARGIN_PX}" y="{y_px - 14}" width="{bar_width_px:.1f}" height="18" fill="{color}"/>',
                f'<text x="{_LEFT_MARGIN_PX + bar_width_px + 8:.0f}" y="{y_px}">{rate:,.0f}</text>',
            ]
    size_attributes = f'width="{_CHART_WIDTH_PX}" height="{y_px + _ROW_HEIGHT_PX}"'
    font_attributes = 'font-family="sans-serif" font-size="14" fill="#1b1f33"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size_attributes} {font_attributes}>'
    return "\n".join([opening_tag, f'<rect {size_attributes} fill="white"/>', *svg_elements, "</svg>\n"])
