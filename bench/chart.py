"""Draws the race's CPU as an SVG: a panel for each job, with a bar for each proxy on a logarithmic scale."""

import math

_COLUMNS = 2
_LEFT_MARGIN = 20
_TITLE_HEIGHT = 46
_PANEL_WIDTH = 440
_PANEL_PADDING = 50
_NAME_WIDTH = 100
_MAX_BAR_WIDTH = 270
_ROW_HEIGHT = 22
_LEAST_MICROSECONDS = 10
_MOST_MICROSECONDS = 100_000


def as_svg(medians):
    """`medians` has microseconds of CPU, by the job's name and then by the proxy's."""
    most_rows = max(len(costs) for costs in medians.values())
    panel_height = _PANEL_PADDING + _ROW_HEIGHT * most_rows
    width = _COLUMNS * _PANEL_WIDTH
    height = _TITLE_HEIGHT + panel_height * math.ceil(len(medians) / _COLUMNS)
    size = f'viewBox="0 0 {width} {height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        f'<text x="{_LEFT_MARGIN}" y="30" font-size="15">Microseconds of CPU, on a logarithmic scale</text>',
    ]
    for index, (title, costs) in enumerate(medians.items()):
        row, column = divmod(index, _COLUMNS)
        left = _LEFT_MARGIN + _PANEL_WIDTH * column
        top = _TITLE_HEIGHT + panel_height * row
        lines += _panel(title, costs, left, top)
    lines.append("</svg>\n")
    return "\n".join(lines)


def _panel(title, costs, left, top):
    lines = [f'<text x="{left}" y="{top + 20}" font-weight="bold">{title}</text>']
    cheapest_first = sorted(costs, key=costs.get)
    for row, name in enumerate(cheapest_first):
        lines += _bar(name, costs[name], left, top + 32 + _ROW_HEIGHT * row)
    return lines


def _bar(name, cost, left, top):
    multiple = max(cost / _LEAST_MICROSECONDS, 1)
    width = _MAX_BAR_WIDTH * math.log(multiple, _MOST_MICROSECONDS / _LEAST_MICROSECONDS)
    colour = "#18794e" if name == "Scallion" else "#b4bdb7"
    bar_left = left + _NAME_WIDTH
    baseline = top + 12
    return [
        f'<text x="{left}" y="{baseline}">{name}</text>',
        f'<rect x="{bar_left}" y="{top}" width="{width:.0f}" height="15" rx="2" fill="{colour}"/>',
        f'<text x="{bar_left + width + 6:.0f}" y="{baseline}">{cost:,.0f}</text>',
    ]
