"""Renders the dashboard's pages."""

import math
import time
from collections.abc import Sequence
from datetime import datetime
from itertools import batched
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from litestar import Response

from gridgate.model.views import UsageSample
from gridgate.web.authentication import AnyRequest, compute_csrf_token

_MAX_PLOT_POINTS = 300
# The viewBox of the plot in nodes.html.
_PLOT_WIDTH = 1000
_PLOT_HEIGHT = 100
# Seconds and symbol of a major unit, then of its minor unit.
_UNIT_PAIRS = ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s"))


def _format_duration(seconds: int) -> str:
    for major_seconds, major_unit, minor_seconds, minor_unit in _UNIT_PAIRS:
        if seconds >= major_seconds:
            major_count, remainder = divmod(seconds, major_seconds)
            return f"{major_count} {major_unit} {remainder // minor_seconds} {minor_unit}"
    return f"{seconds} s"


def _format_relative_time(value: datetime | float | None) -> str:
    if value is None:
        return ""
    offset = (value.timestamp() if isinstance(value, datetime) else value) - time.time()
    duration = _format_duration(int(abs(offset)))
    return f"in {duration}" if offset > 0 else f"{duration} ago"


def _format_polygon_points(samples: Sequence[UsageSample], field: str) -> str:
    """Return the points of an SVG area chart of `field`. Each point is the mean of consecutive samples."""
    start_time = samples[0].time
    total_seconds = (samples[-1].time - start_time).total_seconds() or 1
    max_cores = max(1, *(max(sample.cores, sample.busy) for sample in samples))
    points = [f"0,{_PLOT_HEIGHT}"]
    for group in batched(samples, math.ceil(len(samples) / _MAX_PLOT_POINTS), strict=False):
        x = _PLOT_WIDTH * (group[0].time - start_time).total_seconds() / total_seconds
        y = _PLOT_HEIGHT * (1 - fmean(getattr(sample, field) for sample in group) / max_cores)
        points.append(f"{x:.0f},{y:.1f}")
    return " ".join([*points, f"{_PLOT_WIDTH},{y:.1f}", f"{_PLOT_WIDTH},{_PLOT_HEIGHT}"])


_templates = Environment(
    loader=PackageLoader("gridgate.web"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters.update(
    relative_time=_format_relative_time, polygon_points=_format_polygon_points, number="{:,}".format
)


def render_page(request: AnyRequest, name: str, status_code: int = 200, **variables: Any) -> Response[str]:
    service = request.state.get("service")
    user, csrf_token = (service.whoami(), compute_csrf_token(request)) if service else (None, "")
    html = _templates.get_template(f"{name}.html").render(user=user, csrf_token=csrf_token, section=name, **variables)
    return Response(html, status_code=status_code, media_type="text/html")
