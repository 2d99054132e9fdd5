"""Accounting records as XML, in the element names of the PBS XML Accounting Toolkit and valid against `joblog.xsd`.

Nothing is dropped: a key with no element of its own, or a value that its element cannot hold, becomes a `field`.
"""

from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import BinaryIO

from lxml import etree

from raccoon.accounting import values
from raccoon.accounting.nodespec_xml import nodespec_element
from raccoon.accounting.records import Record
from raccoon.model.errors import RaccoonError
from raccoon.model.nodespec import parse_nodespec
from raccoon.model.text import printable

SCHEMA = Path(__file__).with_name("joblog.xsd")

_RECORD_TAGS = {
    "A": "abort_record",
    "B": "b_record",
    "C": "checkpoint_restart_record",
    "D": "delete_record",
    "E": "execution_record",
    "K": "k_record",
    "Q": "queue_record",
    "R": "rerun_record",
    "S": "start_record",
    "T": "checkpoint_restart_record",
    "U": "u_record",
    "Y": "y_record",
}
_SECTIONS = {"Resource_List": "resource_list", "resources_used": "resources_used"}
_Builder = Callable[[str, str], etree._Element]


def _text(tag: str, value: object) -> etree._Element:
    element = etree.Element(tag)
    element.text = printable(str(value))
    return element


def _whole(tag: str, value: str) -> etree._Element:
    return _text(tag, values.whole(value))


def _seconds(tag: str, value: str) -> etree._Element:
    return _text(tag, values.seconds(value))


def _parent(tag: str, *children: etree._Element) -> etree._Element:
    element = etree.Element(tag)
    element.extend(children)
    return element


def _size(tag: str, value: str) -> etree._Element:
    number, unit = values.size_parts(value)
    return _parent(tag, _text("memory", number), _text("units", unit))


def _hosts(tag: str, value: str) -> etree._Element:
    nodes = (_parent("node", _text("nodename", host), _text("cpu", slots)) for host, slots in values.hosts(value))
    return _parent(tag, *nodes)


_FIELDS: dict[str, _Builder] = {
    **dict.fromkeys(("jobname", "user", "group", "account", "owner", "requestor", "queue"), _text),
    **dict.fromkeys(("authorized_users", "Interactive", "nodelist"), _text),
    **dict.fromkeys(("ctime", "qtime", "etime", "start", "end", "session", "Exit_status"), _whole),
    "duration": _seconds,
    "exec_host": _hosts,
}
_RESOURCES: dict[str, _Builder] = {
    **dict.fromkeys(("cpupercent", "ncpus", "nodect"), _whole),
    **dict.fromkeys(("cput", "walltime"), _seconds),
    **dict.fromkeys(("mem", "vmem"), _size),
}


def write_xml(out: BinaryIO, records: Iterable[Record], properties: Container[str] = ()) -> None:
    """`properties` are the words that, leading a group of a node specification, are not the name of a node."""

    def nodes(tag: str, value: str) -> etree._Element:
        return nodespec_element(parse_nodespec(value), properties, tag)

    resources = _RESOURCES | {"nodes": nodes, "neednodes": nodes}
    with etree.xmlfile(out, encoding="utf-8") as document:
        document.write_declaration()
        with document.element("pbs_jobfile"):
            document.write("\n")
            for record in records:
                document.write(_record(record, resources), pretty_print=True)
    out.write(b"\n")


def _record(record: Record, resources: dict[str, _Builder]) -> etree._Element:
    day, _, clock = record.time.partition("T")
    date = _parent("date", _text("day", day), _text("time", clock))
    root = _parent(_RECORD_TAGS.get(record.type, "other_record"), _text("jobid", record.id), date)
    if record.type in "CT" or record.type not in _RECORD_TAGS:
        root.set("type", record.type)
    sections: dict[str, etree._Element] = {}
    for key, value in record.fields.items():
        prefix, _, resource = key.partition(".")
        if prefix in _SECTIONS:
            if prefix not in sections:
                sections[prefix] = etree.SubElement(root, _SECTIONS[prefix])
            sections[prefix].append(_field(resource, value, resources))
        else:
            root.append(_field(key, value, _FIELDS))
    if record.text:
        root.append(_text("message", record.text))
    return root


def _field(key: str, value: str, builders: dict[str, _Builder]) -> etree._Element:
    if key in builders:
        try:
            return builders[key](key.lower(), value)
        except RaccoonError:
            pass
    element = _text("field", value)
    element.set("name", printable(key))
    return element
