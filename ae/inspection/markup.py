"""HTML and its pictures. A plain string is always text: only what these functions return is taken as markup."""

import base64
import html
import io
from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure
from torch import Tensor

from ..picture import to_picture

_MAX_SIDE = 192
COLOURS = {"good": "#2e8b57", "weak": "#d08c00", "bad": "#c0392b", "plain": "#4a7bb7"}


class Html(str):
    pass


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`class_` stands for `class`."""
    opening = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}{opening}>" + ("" if name in ("img", "meta", "link") else f"{inside}</{name}>"))


def png(image: Tensor | Figure) -> bytes:
    """Of an image (C, h, w) in 0..1, or of a chart. pyplot would need a display, or take over a notebook's."""
    file = io.BytesIO()
    if isinstance(image, Figure):
        image.savefig(file, format="png", dpi=100)
    else:
        picture = to_picture(image)
        picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
        picture.save(file, "PNG", compress_level=3)
    return file.getvalue()


def strip(captions: Sequence[str], images: Iterable[Tensor | Figure]) -> Html:
    """One row of pictures, which share its width."""
    figures = []
    for caption, image in zip(captions, images, strict=True):
        picture = tag("img", src=f"data:image/png;base64,{base64.b64encode(png(image)).decode()}", alt=caption)
        figures.append(tag("figure", picture, tag("figcaption", caption)))
    return tag("div", *figures, class_="strip")


def bar(share: float, text: str, grade: str = "plain") -> Html:
    """A number beside a bar. It is styled in place, so that it also shows in a notebook."""
    fill = f"linear-gradient(to right, {COLOURS[grade]} {min(share, 1):.0%}, #8883 0)"
    style = f"display:inline-block;width:min(5em,9vw);height:.7em;margin-right:.4em;background:{fill}"
    return tag("span", tag("span", style=style), text, style="white-space:nowrap")


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", head) for head in heads)), *body)
