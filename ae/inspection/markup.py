"""Builds HTML. A plain string is always text: only what these functions return is taken as markup."""

import base64
import html
import io
from collections.abc import Iterable, Sequence

from torch import Tensor

from ..picture import to_picture

_MAX_SIDE = 192


class Html(str):
    pass


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`class_` stands for `class`."""
    opening = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}{opening}>" + ("" if name in ("img", "meta", "link") else f"{inside}</{name}>"))


def png(image: Tensor) -> bytes:
    """Of one image (C, h, w) in 0..1."""
    picture, file = to_picture(image), io.BytesIO()
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
    picture.save(file, "PNG", compress_level=3)
    return file.getvalue()


def embedded(data: bytes, description: str, kind: str) -> Html:
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(data).decode()}", alt=description, class_=kind)


def strips(rows: Iterable[tuple[str, Iterable[Tensor]]]) -> Html:
    """Labelled rows of images."""
    cells = [[label, *(embedded(png(image), label, "frame") for image in images)] for label, images in rows]
    return tag("table", *map(_row, cells), class_="strips")


def bar(share: float, text: str, grade: str = "plain") -> Html:
    """A number beside a bar. It is styled in place, so that it also shows in a notebook."""
    colour = {"good": "#2e8b57", "weak": "#d08c00", "bad": "#c0392b", "plain": "#4a7bb7"}[grade]
    fill = f"linear-gradient(to right, {colour} {min(share, 1):.0%}, #8883 0)"
    style = f"display:inline-block;width:7em;height:.7em;margin-right:.5em;background:{fill}"
    return tag("span", tag("span", style=style), text, style="white-space:nowrap")


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    return tag("table", tag("tr", *(tag("th", head) for head in heads)), *map(_row, rows), class_="numbers")


def _row(cells: Sequence[object]) -> Html:
    return tag("tr", *(tag("td", cell) for cell in cells))
