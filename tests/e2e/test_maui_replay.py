"""Traffic that tools/record-maui took from real Maui. When a reply has to change, record it afresh."""

import json

from raccoon.wiki import envelope
from tests.harness import until
from tests.maui import RECORDING, WikiClient, parse_listing, perform, settled_states

# These depend on the time, the account or the machine. Some are absent until a node has been measured.
VARYING = {"UPDATETIME", "QUEUETIME", "STARTTIME", "COMPLETETIME", "UNAME", "GNAME", "CPULOAD"}
MEASURED = {"CMEMORY", "AMEMORY", "CSWAP", "OS", "ARCH"}


def meaning(message):
    payload, key = envelope.unseal(message[9:])
    if not payload.startswith(b"SC=0 ARG="):
        return key, payload
    return key, [
        (name, {word: None if word in VARYING else value for word, value in record.items() if word not in MEASURED})
        for name, record in parse_listing(payload.decode())
    ]


def test_raccoon_still_gives_the_replies_that_real_maui_acted_on(site):
    commands = set()
    for step in map(json.loads, RECORDING.read_text().splitlines()):
        if "request" not in step:
            perform(site, step)
            continue
        until(lambda step=step: settled_states(site) == step["states"], f"the jobs to be {step['states']}")
        reply = WikiClient(site).exchange(step["request"].encode())
        assert meaning(reply) == meaning(step["reply"].encode()), step["request"]
        commands.add(step["request"].partition("CMD=")[2].split()[0])
    assert commands == {"GETNODES", "GETJOBS", "STARTJOB", "CANCELJOB", "SUSPENDJOB", "RESUMEJOB"}
