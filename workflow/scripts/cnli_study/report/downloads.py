"""Embed figures and files in the HTML page as data URIs, so that it is self-contained."""

import base64
import json
import zipfile
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from cnli_study.report.style import PANELS_METADATA_KEY

# Larger files are zipped, except for PDF and YAML files.
_MAX_UNCOMPRESSED_BYTES = 150_000
_CSS_PIXELS_PER_INCH = 110
_CROP_PADDING_PIXELS = 8


@dataclass(frozen=True)
class Download:
    """A file that the page links to, with its content in a data URI."""

    file_name: str
    data_uri: str


@dataclass(frozen=True)
class EmbeddedPanel:
    """One panel of a figure, as a PNG data URI with its display width in CSS pixels."""

    data_uri: str
    width: int


@dataclass(frozen=True)
class EmbeddedFigure:
    """A figure's panels for display, and its vector files for download."""

    panels: list[EmbeddedPanel]
    downloads: list[Download]


def _to_data_uri(content: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def create_download(file_name: str, content: bytes) -> Download:
    """Return a download of `content`, which is zipped if it is large and is not PDF or YAML."""
    if len(content) <= _MAX_UNCOMPRESSED_BYTES or file_name.endswith((".pdf", ".yaml")):
        return Download(file_name, _to_data_uri(content))
    with zipfile.ZipFile(zip_buffer := BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(file_name), content, zipfile.ZIP_DEFLATED)
    return Download(f"{file_name}.zip", _to_data_uri(zip_buffer.getvalue()))


def read_download(path: Path) -> Download:
    """Return a download of the file at `path`."""
    return create_download(path.name, path.read_bytes())


def read_figure_downloads(png_path: Path) -> list[Download]:
    """Return downloads of the PDF and SVG versions of the figure at `png_path`."""
    return [read_download(png_path.with_suffix(suffix)) for suffix in (".pdf", ".svg")]


def _crop_panel(image: Image.Image, bounding_box: list[float]) -> EmbeddedPanel:
    """Crop `image` to `bounding_box`, which is in figure fractions from the bottom left corner."""
    left, bottom, right, top = bounding_box
    padding = _CROP_PADDING_PIXELS
    xs = np.clip([left * image.width - padding, right * image.width + padding], 0, image.width)
    ys = image.height - np.array([top * image.height + padding, bottom * image.height - padding])
    ys = ys.clip(0, image.height)
    panel_image = image.crop((xs[0], ys[0], xs[1], ys[1])).convert("RGB")
    # Quantizing to a palette makes the page much smaller.
    panel_image.quantize(128, Image.Quantize.FASTOCTREE).save(png_buffer := BytesIO(), "png")
    # All figures are displayed at the same scale, so that their text has the same size.
    width = round(panel_image.width / image.info["dpi"][0] * _CSS_PIXELS_PER_INCH)
    return EmbeddedPanel(_to_data_uri(png_buffer.getvalue(), "image/png"), width)


def read_embedded_figure(png_path: Path) -> EmbeddedFigure:
    """Split a figure into its panels, so that they wrap on a narrow screen instead of shrinking.

    A PNG without bounding boxes in its metadata becomes a single panel.
    """
    with Image.open(png_path) as image:
        bounding_boxes = json.loads(image.info.get(PANELS_METADATA_KEY, "[]")) or [[0, 0, 1, 1]]
        panels = [_crop_panel(image, bounding_box) for bounding_box in bounding_boxes]
        return EmbeddedFigure(panels, read_figure_downloads(png_path))
