"""The nodes that bpsh, bpstat and bpcp can name, and BProc's way of naming them."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Sequence

from raccoon.model.allocation import AGENT_FILE, Allocation, Place
from raccoon.model.errors import RaccoonError
from raccoon.model.node import MASTER_NUMBER, NodeState
from raccoon.model.text import suggestion
from raccoon.node_names import expand, fold, terms_of

MASTER = Place("master", MASTER_NUMBER, "local")
_STATES = "|".join(NodeState)
_STATE_WORD = re.compile(rf"all(?:(not)?({_STATES}|boot|error))?")
_NUMBERS = re.compile(r"(-1|[0-9]{1,9})(?:-([0-9]{1,9}))?")


def job_folder() -> str:
    return os.path.dirname(os.environ.get("RACCOON_NODEFILE", ""))


def own_allocation() -> Allocation | None:
    """Inside a job, its nodes, for which no daemon is needed."""
    if not job_folder():
        return None
    try:
        with open(f"{job_folder()}/{AGENT_FILE}", "rb") as file:
            return decode(json.loads(file.readlines()[-1]))
    except FileNotFoundError:
        raise RaccoonError(
            f"RACCOON_NODEFILE names the files of a job that has ended, or is on another host ({job_folder()})"
        ) from None


def whole_cluster(patient: bool = True) -> Allocation:
    from raccoon import instance
    from raccoon.client.connection import RETRY_SECONDS, Connection

    # Left to the collector, it could be closed in a forked step, where its descriptor is by then another file's.
    with contextlib.closing(Connection(instance.selected(), RETRY_SECONDS * patient)) as connection:
        return decode(connection.call("node_map"))


def decode(fields: dict[str, list[list[object]]]) -> Allocation:
    allocation = Allocation(**fields)  # type: ignore[arg-type]
    return allocation._replace(places=[Place(*place) for place in allocation.places])


def is_node_list(word: str, places: Iterable[Place]) -> bool:
    """Whether the word is made of numbers, state words and these nodes' names."""
    known = {MASTER.name, *(place.name for place in places)}

    def is_known(term: str) -> bool:
        try:
            return bool(_NUMBERS.fullmatch(term) or _STATE_WORD.fullmatch(term)) or known.issuperset(expand(term))
        except RaccoonError:
            return False

    terms = terms_of(word)
    return bool(terms) and all(map(is_known, terms))


def select(word: str, allocation: Allocation) -> list[Place]:
    """In the order given. A node that is named twice is there twice."""
    by_name = {MASTER.name: MASTER} | {place.name: place for place in allocation.places}
    by_number = {place.number: place for place in by_name.values()} | {MASTER_NUMBER: MASTER}
    chosen = []
    for term in terms_of(word) or [word]:
        try:
            if term in by_name and not term.isdigit():
                chosen.append(by_name[term])
            elif state := _STATE_WORD.fullmatch(term):
                chosen += [p for p in allocation.places if not state[2] or (p.state == state[2]) != bool(state[1])]
            elif span := _NUMBERS.fullmatch(term):
                first, last = int(span[1]), int(span[2] or span[1])
                if last < first:
                    raise RaccoonError(f"the range {term} runs backwards; write {last}-{first}")
                chosen += [by_number[number] for number in range(first, last + 1)]
            else:
                chosen += [by_name[name] for name in expand(term)]
        except KeyError as error:
            raise _unknown(str(error.args[0]), allocation) from None
    return chosen


def select_some(word: str, allocation: Allocation) -> list[Place]:
    if not (places := select(word, allocation)):
        raise RaccoonError(f"no node matches {word}; `bpstat` shows their states")
    return places


def _unknown(name: str, allocation: Allocation) -> RaccoonError:
    if allocation.lease:
        held = fold(place.name for place in allocation.places)
        return RaccoonError(f"node {name:.80} is not in this job's allocation, which is {held}")
    nearest = suggestion(name[:80], [place.name for place in allocation.places])
    return RaccoonError(f"there is no node {name:.80} (`bpstat` lists them){nearest}")


def names_in_cluster(words: Sequence[str]) -> list[str]:
    """The compute nodes that these lists name, each once."""
    cluster = whole_cluster()
    places = [place for word in words for place in select(word, cluster)]
    if MASTER in places:
        raise RaccoonError("the master is not a compute node; `raccoon nodes` lists them")
    return list(dict.fromkeys(place.name for place in places))
