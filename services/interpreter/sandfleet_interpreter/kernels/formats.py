"""What a result has besides IPython's own formats: a chart's numbers, a table's columns, and JSON.

Matplotlib and pandas are not imported until a cell does that. So a kernel is small, and a cell can upgrade
them.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import orjson
from IPython.core.display_functions import display
from PIL import Image

MAX_TABLE_VALUES = 1_000_000
JSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS

Bundle = dict[str, Any]


def as_json(value: object, default: Callable[[Any], object] | None = None) -> Any:
    """NaN becomes null, which JavaScript can parse."""
    return orjson.loads(orjson.dumps(value, default, JSON_OPTIONS))


def plain_value(value: Any) -> object:
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def more_formats(value: Any) -> Bundle:
    if type(value) is str:
        # E2B's clients expect no quotes.
        return {"text/plain": repr(value)[1:-1]}
    if isinstance(value, list | dict):
        return {"application/json": as_json(value)}
    if is_a(value, "pandas", "DataFrame") and value.size <= MAX_TABLE_VALUES:
        return {
            "e2b/data": as_json({str(name): column.tolist() for name, column in value.items()}, plain_value)
        }
    if is_a(value, "matplotlib.figure", "Figure"):
        from e2b_charts import chart_figure_to_dict

        chart = chart_figure_to_dict(value)
        return {"e2b/chart": as_json(chart, plain_value)} if chart else {}
    return {}


def add_formats(shell: Any) -> None:
    usual_formats = shell.display_formatter.format

    def all_formats(value: object, *arguments: Any, **options: Any) -> tuple[Bundle, Bundle]:
        data, metadata = usual_formats(value, *arguments, **options)
        # What has no such form, as a 3D plot or a list of sockets, still has its text or picture.
        with contextlib.suppress(Exception):
            data |= more_formats(value) if data else {}
        return data, metadata

    shell.display_formatter.format = all_formats
    show_saved_images()


def show_saved_images() -> None:
    """As E2B's clients expect, an image that is saved under a name is a result too."""
    save = Image.Image.save

    def save_and_show(image: Image.Image, fp: Any, format: str | None = None, **options: Any) -> None:
        save(image, fp, format, **options)
        if isinstance(fp, str | os.PathLike):
            display(image)

    Image.Image.save = save_and_show  # type: ignore[method-assign, assignment]
