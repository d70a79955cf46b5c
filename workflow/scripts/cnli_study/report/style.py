"""The matplotlib style, arm colours and file output that all figures share."""

import json
import math
import tempfile
import textwrap
import warnings
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.errors import StudyError
from cnli_study.base.files import write_atomically
from cnli_study.config.figure_names import qualify_figure_name
from cnli_study.report.fonts import find_fonts
from cnli_study.report.warnings import build_figure_note
from cnli_study.stats.metrics import Metric

# Okabe and Ito's colour-blind safe palette. Figures also label every arm with its title.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#666666"]
DPI = 300
# A figure that would exceed this size is rasterized at a lower DPI.
_MAX_PIXELS = 80e6
# The PNG metadata key that holds the bounding boxes of the panels.
PANELS_METADATA_KEY = "Panels"
# Each file format, with the timestamps to omit from its metadata so that output is reproducible.
FILE_FORMATS: dict[str, dict[str, None]] = {
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
    "png": {},
}


def _parse_user_style(style_lines: Sequence[str]) -> Any:
    """Parse the lines of a matplotlib style file, and raise `StudyError` for an invalid value."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "figure_style")
        path.write_text("\n".join(style_lines), encoding="utf-8")
        try:
            return mpl.rc_params_from_file(path, fail_on_error=True, use_default_template=False)
        except ValueError as error:
            raise StudyError(f"`figure_style` is not a valid matplotlib style: {error}.") from error


def use_style(text: str = "", user_style_lines: Sequence[str] = ()) -> None:
    """Reset matplotlib's global settings to the report's style, and apply the user's over it.

    Args:
        text: Every user-provided character that will be drawn, to select fallback fonts.
        user_style_lines: The lines of the study's `figure_style` file.

    Raises:
        StudyError: `user_style_lines` has an invalid value.
    """
    mpl.rcdefaults()
    mpl.style.use(Path(__file__).with_name("figures.mplstyle"))
    mpl.rcParams.update({"font.family": [], "axes.prop_cycle": cycler(color=PALETTE)})
    mpl.style.use(dict(_parse_user_style(user_style_lines)))
    mpl.rcParams["font.family"] = [*mpl.rcParams["font.family"], *find_fonts(text)[0]]
    # Disable math parsing regardless of the user's style, so that a `$` in a title is literal.
    mpl.rcParams.update({"text.parse_math": False, "text.usetex": False})


def assign_arm_colours(results: StudyResults) -> dict[str, str]:
    """Return a hex colour for each arm name, cycling through the current style's colours."""
    colours = mpl.rcParams["axes.prop_cycle"].by_key().get("color", PALETTE)
    return dict(zip(results.study.arm_titles, map(mpl.colors.to_hex, cycle(colours)), strict=False))


def create_placeholder_figure(message: str) -> Figure:
    """Return a figure that contains only `message`, for when there is no data to plot."""
    figure = Figure(figsize=(4, 1))
    figure.suptitle(message)
    return figure


def format_axis_title(metric: Metric) -> str:
    """Return the capitalized title of a metric, followed by `(%)` if it is a proportion."""
    title = metric.title
    return f"{title[0].upper()}{title[1:]}" + (" (%)" if metric.is_proportion else "")


def save_study_figure(
    results: StudyResults, figure: Figure, name: str, suite_names: list[str], extra_note: str = ""
) -> None:
    """Write `figure` with a footnote of the caveats for `suite_names`, followed by `extra_note`.

    In a study with several models, the file name and the footnote of a per-model figure also
    identify the model.
    """
    model_note = f"Model: {results.model_name}. " if results.is_one_of_several_models else ""
    file_stem = qualify_figure_name(name, results.all_model_results.study, results.model_name)
    footnote = f"{model_note}{build_figure_note(results.study, suite_names)} {extra_note}"
    write_figure(figure, results.output_directory, file_stem, footnote)


def _serialize_panel_boxes(figure: Figure) -> str:
    """Return the JSON list of bounding boxes by which the HTML page crops a figure's panels.

    Each is [left, bottom, right, top] in figure fractions, and includes the panel's labels. The
    list is empty for a figure with one panel.
    """
    boxes = (axes.get_tightbbox() for axes in figure.axes if figure.axes[1:])
    to_fractions = figure.transFigure.inverted()
    return json.dumps(
        [np.round(box.transformed(to_fractions).extents, 4).tolist() for box in boxes if box]
    )


def write_figure(figure: Figure, output_directory: Path, file_stem: str, footnote: str) -> None:
    """Add `footnote` to `figure`, and write it in every format to `output_directory`/figures."""
    # The report has its own warning about characters that no installed font has.
    warnings.filterwarnings("ignore", "Glyph .* missing from font")
    if footnote.strip():
        wrapped_footnote = textwrap.fill(footnote.strip(), int(figure.get_figwidth() * 17))
        figure.supxlabel(wrapped_footnote, fontsize=7, color="#555555")
    dpi = min(DPI, math.sqrt(_MAX_PIXELS / figure.get_size_inches().prod()))
    for file_format, metadata in FILE_FORMATS.items():
        # Cropping to the panels would remove a figure-level legend.
        can_crop = file_format == "png" and not figure.legends
        panel_metadata = {PANELS_METADATA_KEY: _serialize_panel_boxes(figure)} if can_crop else {}
        with write_atomically(
            output_directory / "figures" / f"{file_stem}.{file_format}"
        ) as temporary_path:
            figure.savefig(
                temporary_path, format=file_format, dpi=dpi, metadata=metadata | panel_metadata
            )
        # Reuse the layout for the remaining formats, because it takes longer than rendering.
        figure.set_layout_engine("none")
