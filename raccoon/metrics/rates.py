"""Rates from two samples of a host's counters. Where the truth cannot be known, there is no rate, or a low one."""

from raccoon.metrics.sample import Counters, Values

_WRAP = 2**32
_KERNEL_TICK_RATES = (100, 250, 300, 1000, 1024)
_MAX_BYTES_PER_SECOND = 2e11  # twice the fastest network port
_MAX_PACKET_BYTES = 2**16


def rates(old: Counters, new: Counters, local_seconds: float) -> Values:
    """`local_seconds` passed between the arrivals of the two. A reboot gives nothing."""
    # No clock ticks this often in that time, so a longer step is a counter that began again.
    most_ticks = max(2**24, 2000 * local_seconds)
    jiffies = 0
    if old.jiffies is not None and new.jiffies is not None:
        jiffies = _step(old.jiffies, new.jiffies)
    ticks = {state: _step(old.ticks[state], count) for state, count in new.ticks.items() if state in old.ticks}
    for state in ("idle", "iowait", "steal"):
        # The kernel lets these slip back a little.
        if ticks.get(state, 0) > most_ticks * new.cpus:
            ticks[state] = 0
    if jiffies > most_ticks or old.cpus != new.cpus or sum(ticks.values()) > most_ticks * new.cpus:
        return {}
    seconds = _elapsed(old, new, jiffies, local_seconds)
    if seconds <= 0:
        return {}
    values = _processor_use(ticks, new.cpus * (jiffies or 100 * seconds)) if new.cpus else {}
    return values | _traffic(old, new, seconds)


def _step(old: int, new: int) -> int:
    """How far a counter went, if going back means that it wrapped. That holds for a sum of counters too."""
    return new - old if new >= old else (new - old) % _WRAP


def _elapsed(old: Counters, new: Counters, jiffies: int, local_seconds: float) -> float:
    """The host's own measure, which delays on the way do not affect, if a second clock bears it out.

    Neither the unit of the time stamp nor the tick rate is sent, and the host's wall clock may have been set.
    """
    stamp = 0 if old.timestamp is None or new.timestamp is None else _step(old.timestamp, new.timestamp)
    for witness in (stamp / 1000, stamp, local_seconds):
        for rate in _KERNEL_TICK_RATES:
            if jiffies and abs(jiffies / rate - witness) <= 0.08 * witness:
                return witness if witness == stamp / 1000 else jiffies / rate
    return local_seconds


def _processor_use(ticks: dict[str, int], expected_ticks: float) -> Values:
    counted = sum(ticks.values())
    if "idle" not in ticks or not counted:
        ticks["idle"] = max(0, round(expected_ticks) - counted) if counted else 1
        counted += ticks["idle"]
    percent = 100 / counted
    values: Values = {
        "cpu_user": ticks.get("user", 0) * percent,
        "cpu_nice": ticks.get("nice", 0) * percent,
        "cpu_system": (ticks.get("system", 0) + ticks.get("irq", 0) + ticks.get("softirq", 0)) * percent,
        "cpu_idle": ticks["idle"] * percent,
    }
    if "iowait" in ticks:
        values["cpu_wio"] = ticks["iowait"] * percent
    if "steal" in ticks:
        values["cpu_steal"] = ticks["steal"] * percent
    return values


def _traffic(old: Counters, new: Counters, seconds: float) -> Values:
    bytes_in = packets_in = bytes_out = packets_out = 0
    most = _MAX_BYTES_PER_SECOND * seconds
    for name, counts in new.interfaces.items():
        before = old.interfaces.get(name, counts)
        if before == counts:
            continue
        steps = [after - earlier for earlier, after in zip(before, counts, strict=True)]
        if min(steps) < 0:
            if old.wide or new.wide or not (_wrapped(*steps[:2]) and _wrapped(*steps[2:])):
                continue
            steps = [step % _WRAP for step in steps]
        if max(steps) <= most:
            bytes_in += steps[0]
            packets_in += steps[1]
            bytes_out += steps[2]
            packets_out += steps[3]
    return {
        "bytes_in": bytes_in / seconds,
        "pkts_in": packets_in / seconds,
        "bytes_out": bytes_out / seconds,
        "pkts_out": packets_out / seconds,
    }


def _wrapped(byte_step: int, packet_step: int) -> bool:
    """Whether steps back are better explained by a 32-bit wrap than by an interface that was reset."""
    sent, packets = byte_step % _WRAP, packet_step % _WRAP
    if packet_step < 0:
        return packets <= sent < _WRAP // 2
    return byte_step >= 0 or sent < _WRAP // 2 or sent <= packets * _MAX_PACKET_BYTES
