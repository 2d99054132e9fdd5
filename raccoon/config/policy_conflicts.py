"""Policy keys that name something which the file does not have, or that could never take effect."""

from collections.abc import Collection, Iterator

from raccoon.config.schema import Settings
from raccoon.config.shapes import Conflict, KeyPath
from raccoon.model.text import suggestion
from raccoon.policy.site import ROLES


def policy_conflicts(settings: Settings) -> Iterator[Conflict]:
    yield from _queues(settings)
    yield from _people(settings)
    yield from _projects(settings)
    for branch in settings.facilities:
        yield from _unknown(("facilities", branch), branch.rpartition("/")[0], "facilities", settings.facilities)
    if settings.require_project and not settings.projects:
        yield ("require_project",), "every job would be refused, because `projects` lists none", ("projects",)


def _unknown(path: KeyPath, name: str | None, section: str, known: Collection[str]) -> Iterator[Conflict]:
    if name and name not in known:
        yield path, f"`{section}` does not list {name!r}{suggestion(name, known)}", (section,)


def _queues(settings: Settings) -> Iterator[Conflict]:
    nodes = {name for entry in settings.nodes for name in entry.names}
    ranks = {name: (ROLES.index(queue.role), -queue.priority) for name, queue in settings.queues.items()}
    for name, queue in settings.queues.items():
        here = "queues", name
        if queue.nodes and queue.role == "special":
            yield (*here, "nodes"), "a special queue may use all nodes; leave this out", (*here, "role")
        elif queue.nodes and nodes:
            stranger = next((node for node in queue.nodes if node not in nodes), None)
            yield from _unknown((*here, "nodes"), stranger, "nodes", nodes)
        if queue.min_processors > (queue.max_processors or queue.min_processors):
            yield (*here, "min_processors"), "it is above max_processors", (*here, "max_processors")
        for other in queue.preempts:
            yield from _unknown((*here, "preempts"), other, "queues", ranks)
            if other in ranks and ranks[other] <= ranks[name]:
                cause = f"only a lower queue can be preempted; give {other} `role: standby` or a lower priority"
                yield (*here, "preempts"), cause, ("queues", other)


def _people(settings: Settings) -> Iterator[Conflict]:
    for section, entries in (("users", settings.users), ("groups", settings.groups)):
        for name, entry in entries.items():
            if name.startswith("@"):
                yield (section, name), "write a group's name without @, under `groups`", (section,)
            yield from _unknown((section, name, "project"), entry.project, "projects", settings.projects)
            for queue in entry.in_queues:
                yield from _unknown((section, name, "in_queues"), queue, "queues", settings.queues)


def _projects(settings: Settings) -> Iterator[Conflict]:
    for name, project in settings.projects.items():
        here = "projects", name
        yield from _unknown((*here, "division"), project.division, "divisions", settings.divisions)
        yield from _unknown((*here, "facility"), project.facility, "facilities", settings.facilities)
        yield from _unknown((*here, "hold_queue"), project.hold_queue, "queues", settings.queues)
        if project.hold_queue in settings.queues and settings.queues[project.hold_queue].role != "hold":
            yield (*here, "hold_queue"), f"give queue {project.hold_queue} `role: hold`", ("queues", project.hold_queue)
