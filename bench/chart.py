"""Draws the comparisons as an SVG file: a panel for each measure and a bar for each system."""

from html import escape

from .results import OURS, Report, format_value

WIDTH = 860
MARGIN = 20
BAR_LEFT = 270
LONGEST_BAR = 430
LINE_HEIGHT = 24
BAR_HEIGHT = 16
OUR_COLOR, PEER_COLOR = "#1d63c4", "#a3abb5"


def draw_chart(report: Report) -> str:
    shapes: list[str] = []
    y = MARGIN
    for section in report.measures.values():
        bars = [(row, row.value) for row in section.rows if row.system and row.value is not None]
        if not bars:
            continue
        y += LINE_HEIGHT // 2
        shapes.append(_text(MARGIN, y, section.title, 'font-weight="bold"'))
        largest = max(value for _, value in bars)
        for row, value in bars:
            y += LINE_HEIGHT
            length = max(1, round(LONGEST_BAR * value / largest)) if largest > 0 else 1
            color = OUR_COLOR if row.system == OURS else PEER_COLOR
            shapes += [
                _text(BAR_LEFT - 8, y, row.label, 'text-anchor="end"'),
                f'<rect x="{BAR_LEFT}" y="{y - BAR_HEIGHT + 3}" width="{length}" '
                f'height="{BAR_HEIGHT}" fill="{color}"/>',
                _text(BAR_LEFT + length + 8, y, f"{format_value(value)} {row.unit}"),
            ]
        y += LINE_HEIGHT
    y += LINE_HEIGHT // 2
    caption = f"Medians of one run on {report.hardware['cores']} cores, {report.hardware['cpu']}"
    shapes.append(_text(MARGIN, y, caption, 'fill="#59636e"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + MARGIN}" '
            f'viewBox="0 0 {WIDTH} {y + MARGIN}" font-family="sans-serif" font-size="13">',
            "<title>graphfold beside its peers</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, content: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(content)}</text>'
