"""In whose name a key may speak. No I/O.

Redis vouches for the sender of each report, because it lets each user write only to a hash of its own.
"""

import re
from urllib.parse import unquote

from rollmq.schemas.wire.messages import Broker, Busy, Death, Message, Report
from rollmq.schemas.wire.sweep_messages import Offer

BROKER = "broker"  # the user of all brokers
SHARED = ""  # in place of a sender, for the hash that only the learner's key can write to, where keys have their own


def user_of(url: str) -> str:
    """As whom this URL logs in to Redis, if as anybody."""
    found = re.match(r"[\w+]+://([^:/@]+):[^/]*@", url)
    return unquote(found[1]) if found else ""


def owned_name(url: str, name: str) -> str:
    """The name under which whoever logs in with this URL may report."""
    return f"{user}@{name}" if (user := user_of(url)) else name


def overreach(sender: str, message: Message | Offer) -> str:
    """Why this sender may not send this message, if it may not."""
    if sender == SHARED or (sender == BROKER and isinstance(message, Broker)):
        return ""
    match message:
        case Report(worker=identity) if identity.parent:
            role = "one of the learner's own workers"
        case Report() | Busy() | Death() | Offer():
            name = _name_in(message)
            if sender != BROKER and name.rpartition("@")[0] == sender:
                return ""
            role = f"the worker {name!r:.100}"
        case Broker():
            role = "a broker"
        case _:
            role = "the learner or `rollmq tasks`"
    return f"the key {sender!r:.100} spoke as {role}, which it may not. Consider `rollmq keygen --revoke`"


def _name_in(message: Report | Busy | Death | Offer) -> str:
    if isinstance(message, Report):
        return message.worker.name
    return message.name if isinstance(message, Offer) else message.worker
