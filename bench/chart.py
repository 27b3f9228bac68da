"""The race's CPU as an SVG: a panel for each kind of work, on a logarithmic scale."""

import math

_PANEL, _NAMES, _BARS, _ROW = 440, 100, 270, 22
_LEAST, _MOST = 10, 100_000


def of(medians):
    parts, height = [], 50 + _ROW * len(next(iter(medians.values())))
    for place, (title, costs) in enumerate(medians.items()):
        left, top = 20 + _PANEL * (place % 2), 66 + height * (place // 2)
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{title}</text>')
        for row, (name, cost) in enumerate(sorted(costs.items(), key=lambda pair: pair[1])):
            y, width = top + 12 + _ROW * row, _BARS * math.log(max(cost / _LEAST, 1), _MOST / _LEAST)
            colour = "#18794e" if name == "Scallion" else "#b4bdb7"
            parts += (
                f'<text x="{left}" y="{y + 12}">{name}</text>',
                f'<rect x="{left + _NAMES}" y="{y}" width="{width:.0f}" height="15" rx="2" fill="{colour}"/>',
                f'<text x="{left + _NAMES + width + 6:.0f}" y="{y + 12}">{cost:,.0f}</text>',
            )
    size = f'viewBox="0 0 {2 * _PANEL} {46 + height * math.ceil(len(medians) / 2)}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        '<text x="20" y="30" font-size="15">Microseconds of CPU, on a logarithmic scale</text>',
    )
    return "\n".join((*head, *parts, "</svg>\n"))
