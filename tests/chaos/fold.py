"""What the log says of one sandbox after each event. It shares no code with the servers."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Status(NamedTuple):
    state: str = "pending"
    worker: str | None = None
    deadline: str | None = None
    reason: str | None = None

    @classmethod
    def shown_by(cls, sandbox: Any) -> "Status":
        return cls(*(sandbox["status"][name] for name in cls._fields))


@dataclass(frozen=True)
class Sandbox:
    # A state, or `restoring`, `moving` or `hibernated`.
    phase: str = "pending"
    worker: str | None = None
    deadline: str | None = None
    reason: str | None = None
    # From when it sets out for a worker until that has confirmed its thaw.
    resumption: Any = None
    is_waiting: bool = False
    # The parts of its last checkpoint, and whether it has stood still since.
    parts: tuple[str, ...] = ()
    is_saved: bool = False
    open_save: str | None = None

    @property
    def is_moving(self) -> bool:
        return bool(self.resumption and self.resumption.get("is_move"))

    @property
    def status(self) -> Status:
        if self.resumption and self.phase in ("pending", "restoring"):
            own = "pending" if self.phase == "pending" else "starting"
            state = ("paused" if self.is_waiting else "running") if self.is_moving else own
            return Status(state, self.worker, self.resumption.get("deadline"))
        state = {"moving": "running", "hibernated": "paused"}.get(self.phase, self.phase)
        return Status(state, self.worker, self.deadline, self.reason)

    def after(self, event: Any) -> "Sandbox":
        deadline = event.get("deadline", self.deadline)
        unbound = Sandbox(resumption=self.resumption, parts=self.parts, is_saved=self.is_saved)
        match event["type"].removeprefix("Sandbox"):
            case "Waiting":
                return replace(self, is_waiting=True)
            case "Bound":
                phase = "restoring" if event.get("is_restore") else "starting"
                return replace(unbound, phase=phase, worker=event["worker"], deadline=deadline)
            case "Delayed":
                return replace(self, deadline=deadline)
            case "Started" | "Resumed":
                return replace(self, phase="running", deadline=deadline, is_saved=False, open_save=None)
            case "Renewed":
                resumption = self.resumption and self.resumption | {"deadline": deadline}
                is_leased = self.phase in ("starting", "running", "moving")
                return replace(self, deadline=deadline if is_leased else self.deadline, resumption=resumption)
            case "Paused":
                open_save = self.open_save if self.phase == "paused" else None
                return replace(self, phase="paused", deadline=deadline, open_save=open_save)
            case "LeaseConfirmed":
                return replace(self, resumption=None, parts=() if self.is_moving else self.parts)
            case "SaveStarted":
                phase = "moving" if "move" in event["save"] else self.phase
                return replace(self, phase=phase, open_save=event["save"]["id"])
            case "Saved":
                parts = tuple(part["id"] for part in event["checkpoint"]["parts"])
                return replace(self, parts=parts, is_saved=True, open_save=None)
            case "SaveFailed":
                return replace(
                    self, phase="running" if self.phase == "moving" else self.phase, open_save=None
                )
            case "Hibernated":
                return Sandbox("hibernated", deadline=deadline, parts=self.parts, is_saved=True)
            case "Departed" | "Woken":
                return replace(unbound, resumption=event["resumption"])
            case "Requeued":
                return replace(unbound, is_saved=bool(self.resumption))
            case "Crashed" | "Ended":
                phase = event["type"].removeprefix("Sandbox").lower()
                return Sandbox(phase, self.worker, self.deadline if self.worker else None, event["reason"])
            case _:
                return self
