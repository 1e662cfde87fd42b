"""A worker's data messages, which it keeps until the learner has acknowledged them. No I/O."""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollmq.schemas.errors import Error
from rollmq.schemas.wire import data_messages, messages
from rollmq.schemas.wire.data_messages import MAX_DATA_MESSAGE_BYTES, Frames
from rollmq.schemas.wire.messages import CREDIT_BYTES, DataMessage, RunState
from rollmq.workers.rollout.fragments import MAX_ROWS_BYTES, FragmentGroup


@dataclass(frozen=True)
class _Unacknowledged:
    number: int
    frames: Frames
    size: int
    steps: int


class Outbox:
    def __init__(self, worker: str, ticket: str = "") -> None:
        self._worker, self._ticket = worker, ticket
        self._messages: deque[_Unacknowledged] = deque()
        self.last_number = 0
        self.acknowledged = 0
        self.attempt = 0  # how often the learner has asked for all messages again
        self._sent = 0
        self._broker = ""

    def __len__(self) -> int:
        return len(self._messages)

    @property
    def full(self) -> bool:
        return sum(message.size for message in self._messages) >= CREDIT_BYTES

    @property
    def steps(self) -> int:
        return sum(message.steps for message in self._messages)

    def add(
        self, group: FragmentGroup, run_state: RunState, seconds: tuple[float, float], inexact_causes: tuple[str, ...]
    ) -> None:
        """A group that is too large for one message goes in several."""
        header = DataMessage(
            incarnation=run_state.incarnation,
            worker=self._worker,
            number=self.last_number + 1,
            fragments=group.fragments,
            optional_columns=tuple(map(data_messages.optional_columns_of, group.rows, group.layouts)),
            seconds=seconds,
            codec=data_messages.codec_for(run_state.spec, group.layouts),
            inexact_causes=inexact_causes,
            ticket=self._ticket,
        )
        # The rows' size in memory bounds what the learner gets when it inflates and pads them.
        frames = data_messages.encode(header, group.rows, group.layouts) if group.nbytes <= MAX_ROWS_BYTES else ()
        if frames and (size := sum(map(len, frames))) <= MAX_DATA_MESSAGE_BYTES:
            self.last_number += 1
            steps = sum(map(run_state.spec.steps_in, group.fragments))
            self._messages.append(_Unacknowledged(header.number, frames, size, steps))
        elif len(group.fragments) > 1:
            first, second = group.halves()
            self.add(first, run_state, seconds, inexact_causes)
            self.add(second, run_state, (0.0, 0.0), inexact_causes)
        else:
            raise Error(
                f"A fragment of slot {group.fragments[0].slot} is over a data message's limit of "
                f"{MAX_DATA_MESSAGE_BYTES:,} bytes: its rows take {group.nbytes:,}, and its replay log "
                f"{len(messages.encode(header)):,}. Lower --horizon or --envs-per-instance."
            )

    def acknowledge(self, number: int) -> None:
        while self._messages and self._messages[0].number <= number:
            self.acknowledged = self._messages.popleft().number

    def resend(self) -> None:
        self.attempt += 1
        self._sent = 0

    def choose_broker(self, brokers: Sequence[str]) -> str | None:
        """Workers spread over the brokers, and each resend tries the next one."""
        if not brokers:
            return None
        choice = brokers[(zlib.crc32(self._worker.encode()) + self.attempt) % len(brokers)]
        if choice != self._broker:
            self._broker, self._sent = choice, 0
        return choice

    def send(self, push: Callable[[Frames], bool]) -> None:
        """Offers `push` the messages that are not on their way yet, until it refuses one."""
        for message in self._messages:
            if message.number > self._sent:
                if not push(message.frames):
                    return
                self._sent = message.number
