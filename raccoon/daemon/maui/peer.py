"""Which user owns the other end of a loopback TCP connection, by sock_diag(7).

/proc/net/tcp has the same facts, but reading it walks every socket: 6 ms on an idle machine, against 0.1 ms here.
"""

import socket
import struct

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ESTABLISHED = 1
_NO_COOKIE = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_ENDS = struct.Struct("!HH16s16s")  # the start of inet_diag_sockid
_QUESTION = struct.Struct(f"=BBxxI{_ENDS.size}sIII")  # inet_diag_req_v2
_ANSWER = struct.Struct(f"=BBxx{_ENDS.size}s24xII")  # inet_diag_msg: family, state, ends, uid, inode


def owner_of_peer(peer: tuple[str, int], local: tuple[str, int]) -> int | None:
    """None on any doubt. A socket that its process has closed has no inode, and shows as root's."""
    ends = _ENDS.pack(peer[1], local[1], socket.inet_aton(peer[0]), socket.inet_aton(local[0]))
    question = _QUESTION.pack(socket.AF_INET, socket.IPPROTO_TCP, 1 << _ESTABLISHED, ends, 0, _NO_COOKIE, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + question)
        answer, (sender, _) = kernel.recvfrom(8192, socket.MSG_DONTWAIT)
    if sender != 0 or _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    family, state, found_ends, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    return int(uid) if (family, state, found_ends) == (socket.AF_INET, _ESTABLISHED, ends) and inode else None
