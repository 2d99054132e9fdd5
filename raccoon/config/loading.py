"""Reading an instance's settings."""

import json
import socket

import yaml

from raccoon.config.nodes import NodeRange
from raccoon.config.schema import Settings
from raccoon.instance import Instance


def load_settings(instance: Instance) -> Settings:
    """The settings in force, with `nodes` filled in where the file lists none."""
    text = instance.settings_file.read_text("utf-8-sig") if instance.settings_file.exists() else ""
    settings = Settings.model_validate(yaml.load(text, yaml.BaseLoader) or {})
    return settings if settings.nodes else settings.model_copy(update={"nodes": (_local_nodes(instance),)})


def _local_nodes(instance: Instance) -> NodeRange:
    layout = json.loads(instance.layout_file.read_bytes()) if instance.layout_file.exists() else {}
    count = layout.get("nodes")
    names = tuple(f"n{number}" for number in range(count)) if count else (socket.gethostname().split(".")[0].lower(),)
    return NodeRange(names=names, transport="local", cpus=layout.get("cpus"))
