"""Where a turn's time goes. Each phase lasts until the next begins."""

_MOST_PHASES = 64


class Timeline:
    def __init__(self) -> None:
        self.phases: list[tuple[str, float, float, str | None]] = []
        """The first of those that are over: name, start, end and replica."""
        self.seconds: dict[str, float] = {}
        """By name, over all of them."""
        self.replicas: dict[str, None] = {}
        """Those that have worked on the turn, in order."""
        self.phase: str | None = None
        self._replica: str | None = None
        self._since = 0.0

    def begin(self, phase: str | None, at: float, replica: str | None = None) -> None:
        if (phase, replica) == (self.phase, self._replica):
            return
        at = max(at, self._since)
        if self.phase:
            self.seconds[self.phase] = self.seconds.get(self.phase, 0) + at - self._since
            if len(self.phases) < _MOST_PHASES:
                self.phases.append((self.phase, self._since, at, self._replica))
        if replica and phase == "prefill":
            self.replicas[replica] = None
        self.phase, self._replica, self._since = phase, replica, at

    def first_token(self, now: float, prefill_s: float) -> None:
        """Only now does the engine say when the turn left its queue."""
        self.begin("prefill", now - prefill_s, self._replica)
        self.begin("decode", now, self._replica)

    def end(self, now: float) -> None:
        self.begin(None, now)
