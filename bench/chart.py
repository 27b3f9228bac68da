"""Draws figures as an SVG: some panels, each with a bar for each proxy."""

import math

_COLUMNS = 2
_LEFT_MARGIN = 20
_TITLE_HEIGHT = 46
_PANEL_WIDTH = 440
_PANEL_PADDING = 50
_NAME_WIDTH = 140
_MAX_BAR_WIDTH = 230
_ROW_HEIGHT = 22
_LEAST_MICROSECONDS = 10
_MOST_MICROSECONDS = 100_000


def as_logarithmic_svg(title, panels):
    """`panels` has microseconds, by the panel's name and then by the proxy's. All share one scale."""

    def bar(cost, _):
        multiple = max(cost / _LEAST_MICROSECONDS, 1)
        return math.log(multiple, _MOST_MICROSECONDS / _LEAST_MICROSECONDS), f"{cost:,.0f}"

    return _svg(title, panels, bar)


def as_linear_svg(title, panels):
    """Each panel has its own scale, from zero to its largest figure."""
    return _svg(title, panels, lambda cost, largest: (cost / largest, f"{cost:.2f}"))


def _svg(title, panels, bar):
    """`bar` takes a figure and its panel's largest. It returns a length from 0 to 1, and a label."""
    most_rows = max(len(costs) for costs in panels.values())
    panel_height = _PANEL_PADDING + _ROW_HEIGHT * most_rows
    width = _COLUMNS * _PANEL_WIDTH
    height = _TITLE_HEIGHT + panel_height * math.ceil(len(panels) / _COLUMNS)
    size = f'viewBox="0 0 {width} {height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        f'<text x="{_LEFT_MARGIN}" y="30" font-size="15">{title}</text>',
    ]
    for index, (heading, costs) in enumerate(panels.items()):
        row, column = divmod(index, _COLUMNS)
        left = _LEFT_MARGIN + _PANEL_WIDTH * column
        top = _TITLE_HEIGHT + panel_height * row
        lines.append(f'<text x="{left}" y="{top + 20}" font-weight="bold">{heading}</text>')
        for place, name in enumerate(sorted(costs, key=costs.get)):
            length, label = bar(costs[name], max(costs.values()))
            lines += _row(name, length, label, left, top + 32 + _ROW_HEIGHT * place)
    lines.append("</svg>\n")
    return "\n".join(lines)


def _row(name, length, label, left, top):
    width = _MAX_BAR_WIDTH * length
    colour = "#18794e" if name.startswith("Scallion") else "#b4bdb7"
    bar_left = left + _NAME_WIDTH
    baseline = top + 12
    return [
        f'<text x="{left}" y="{baseline}">{name}</text>',
        f'<rect x="{bar_left}" y="{top}" width="{width:.0f}" height="15" rx="2" fill="{colour}"/>',
        f'<text x="{bar_left + width + 6:.0f}" y="{baseline}">{label}</text>',
    ]
