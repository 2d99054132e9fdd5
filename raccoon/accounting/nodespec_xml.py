"""A node specification in the element names of the PBS XML Accounting Toolkit."""

from collections.abc import Container

from lxml import etree

from raccoon.model.nodespec import NodeSpec


def nodespec_element(spec: NodeSpec, properties: Container[str] = (), tag: str = "neednodes") -> etree._Element:
    """A group's leading word is a node's name unless it is among `properties`.

    The toolkit has no names for `gpus` and `mics`, so they are further attributes, present only where asked for.
    """
    root = etree.Element(tag)
    for word in (*spec.globals, *["shared"] * spec.shared, *["excl"] * spec.exclusive):
        etree.SubElement(root, "globalproperty").text = word
    for group, text in zip(spec.groups, spec.text.partition("#")[0].split("+"), strict=True):
        element = etree.SubElement(root, "nodegroup", numnodes=str(group.nodes))
        for key in ("ppn", "gpus", "mics"):
            if f"{key}=" in text:
                element.set(key, str(getattr(group, key)))
        if group.host:
            etree.SubElement(element, "property" if group.host in properties else "nodename").text = group.host
        for word in (*group.properties, *group.gpu_flags):
            etree.SubElement(element, "property").text = word
    return root
