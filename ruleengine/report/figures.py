"""Creates figures, and encodes them as SVG data URIs so that the page is self-contained."""

import base64
import io
import warnings

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from ruleengine.core.scalars import escape_unprintable

BLUE, ORANGE, GRAY = "#2b6cb0", "#dd6b20", "#d9dee5"
_MAX_NAME_LENGTH = 16


def create_axes(
    width: float,
    height: float,
    bottom_margin: float,
    left_margin: float = 0.6,
    top_margin: float = 0.1,
) -> tuple[Figure, Axes]:
    """Create a figure with one plot. All arguments are in inches."""
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(
        left=left_margin / width,
        bottom=bottom_margin / height,
        right=1 - 0.2 / width,
        top=1 - top_margin / height,
    )
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    return figure, axes


def truncate_name(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    name = escape_unprintable(name)
    return name if len(name) <= max_length else f"{name[: max_length - 1]}…"


def format_legend_label(name: str) -> str:
    return f" {truncate_name(name)}"  # matplotlib omits a label with a leading underscore


def encode_data_uri(figure: Figure) -> str:
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a user's "$" is literal
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser renders text with its own fonts
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
