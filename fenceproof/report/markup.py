"""Builds XML and HTML as a tree, so that the serializer escapes every piece of text."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from fenceproof.report.wording import printable

Child = Element | str | None


def tag(element: str, /, *children: Child, **attributes: object) -> Element:
    """`class_` becomes `class`, and `marker_end` becomes `marker-end`. What is None is left out."""
    names = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items() if value is not None}
    node = Element(element, {name: printable(str(value)) for name, value in names.items()})
    for child in children:
        if isinstance(child, Element):
            node.append(child)
        elif child is not None:
            text = "\n".join(map(printable, child.split("\n")))
            if len(node):
                node[-1].tail = (node[-1].tail or "") + text
            else:
                node.text = (node.text or "") + text
    return node
