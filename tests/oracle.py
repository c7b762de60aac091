"""The rules in plain Python, one record at a time. It shares no code with the package."""

import copy


class Refused(Exception):
    pass


class Ambiguous(Exception):
    """The rules leave open which episode a record continues, or whether the order is refused."""


class Episode:
    def __init__(self):
        self.records = {}  # by step
        self.last = -1
        self.offset = 0
        self.finished = self.started = False
        self.previous = self.following = None
        self.tail = None  # the last step's next frame
        self.loaded = False


class Record:
    def __init__(self, data, episode, step, rollout):
        self.data, self.episode, self.step, self.rollout = data, episode, step, rollout
        self.slot = None

    def at(self, offset):
        return self.episode.records.get(self.step + offset)

    def run(self, direction):
        """The stored steps that follow (or precede) without a hole, nearest first."""
        found = []
        while record := self.at(direction * (len(found) + 1)):
            found.append(record)
        return found

    def has_past(self, steps):
        return all(self.at(-back) for back in range(1, min(steps, self.step) + 1))

    def finishes(self):
        return self.episode.finished and self.step + len(self.run(1)) == self.episode.last


class Oracle:
    """Records are dicts with "done", and with "id", "step" and "is_init" if the data has them.

    If the data `chains`, a record's "frame" is compared with the "next_frame" before it.
    """

    def __init__(self, capacity, width=None, chains=False):
        self.capacity, self.width, self.chains = capacity, width, chains
        self.slots, self.names, self.lanes = {}, {}, {}
        self.waiting = []  # (name, episode): unfinished, though another has the name now
        self.arrivals = []  # (name, data) of each record that was appended
        self.repeated = False  # whether the stored observations have ever repeated much
        self.head = self.rollouts = self.size = 0

    def empty(self, counted):
        """`counted` says that the records have step numbers or is_init."""
        self._evict(list(self.slots))
        self.waiting = [*self.waiting, *self.names.items()] if self.chains and not counted else []
        self.names, self.arrivals = {}, []
        self.head = self.size = 0

    def load(self):
        for episode in self.names.values():
            episode.loaded = True

    def extend(self, rows, source=None):
        count = sum(map(len, rows))
        if count > self.capacity:
            raise Refused("too large")
        if self.width:
            slots = [t * self.width + e for e in range(self.width) for t in range(len(rows[0]))]
        else:
            slots = range(count)
        lanes = [lane for lane, row in enumerate(rows) for _ in row]
        slots = [(self.head + slot) % self.capacity for slot in slots]
        records = [data for row in rows for data in row]
        self._write(slots, records, lanes, source)
        names = [(source, data.get("id", lane)) for data, lane in zip(records, lanes, strict=True)]
        self.arrivals += zip(names, records, strict=True)
        if self.chains and self._may_pass_for_misordered():
            raise Ambiguous
        self.size = min(self.size + count, self.capacity)
        self.head = (self.head + count) % self.capacity

    def _may_pass_for_misordered(self):
        """Whether many step numbers claim a false join, several because the true one came later.

        The buffer refuses windows if that is so for a large share of the joins that it looks at.
        """
        previous, false, early = {}, 0, 0
        for at, (name, data) in enumerate(self.arrivals):
            before, previous[name] = previous.get(name), data
            claimed = before and "step" in data and data["step"] == before["step"] + 1
            if claimed and before["next_frame"] != data["frame"]:
                false += 1
                early += any(
                    later["next_frame"] == data["frame"] for _, later in self.arrivals[at:]
                )
        return false >= 8 and early >= 3

    def fail(self, count):
        """A write that stopped half-way costs the records that it would have evicted."""
        self._evict((self.head + slot) % self.capacity for slot in range(count))
        self._forget()

    def _evict(self, slots):
        for slot in slots:
            if old := self.slots.pop(slot, None):
                del old.episode.records[old.step]

    def _forget(self):
        self.names = {k: e for k, e in self.names.items() if e.records or not e.finished}

    def assign(self, slot, data, compared):
        """`compared` names a record's observations, which identify it if it has no id."""
        old = self.slots[slot]
        known_by = ["id"] if "id" in data else compared
        same = ("id" in data or bool(compared)) and all(
            data[key] == old.data[key] for key in known_by
        )
        if "step" in data:
            same = same and data["step"] == old.data["step"]
            same = same and (old.step == 0 or not data.get("is_init"))
        elif "is_init" in data:
            same = same and data["is_init"] == (old.step == 0)
        if not same:
            episodes = [*self.names.values(), *(episode for _, episode in self.waiting)]
            episodes += [record.episode for record in self.slots.values()]
            self.known_ids = {e.name[1] for e in episodes if e.records or not e.finished}
            if (None, -1) in self.names:  # Without ids, this is the last record that was assigned.
                self.names[None, -1].loaded = bool(compared)
            return self._write([slot], [data], [-1], None)
        old.data = data
        if old.step == old.episode.last:
            old.episode.finished, old.episode.tail = data["done"], data["next_frame"]
        self._split()

    def _write(self, *arguments):
        copy.deepcopy(self)._apply(*arguments)  # If this is refused, nothing has changed.
        self._apply(*arguments)

    def _apply(self, slots, records, lanes, source):
        self.rollouts += 1
        ended = {lane: e.finished and bool(e.records) for lane, e in self.lanes.items()}
        self._evict(slots)
        for slot, data, lane in zip(slots, records, lanes, strict=True):
            episode, step = self._label(data, source, lane, ended.get((source, lane)))
            if step < 0 or step in episode.records:
                raise Refused("negative or duplicate")
            record = self.slots[slot] = episode.records[step] = Record(
                data, episode, step, self.rollouts
            )
            record.slot, ended[source, lane] = slot, data["done"]
            episode.started |= step == 0
            episode.loaded = False
            if step >= episode.last:
                episode.last, episode.finished = step, data["done"]
                episode.tail = data.get("next_frame")
        self._forget()
        self._split()
        self.repeated |= self._observations_repeat()

    def _observations_repeat(self):
        frames = [record.data.get("next_frame") for record in self.slots.values()]
        return len(set(frames)) < 0.8 * len(frames)

    def _label(self, data, source, lane, follows_an_end):
        name = source, data.get("id", lane)
        old = episode = self.names.get(name)
        zero = data.get("step") == 0 or data.get("is_init", False)
        if "step" in data:
            fresh = zero and (old is None or old.started or "id" not in data)
            if data["step"] < 0 or (zero and not fresh and data["step"] != 0):
                raise Refused("negative, or is_init came late")
        elif "is_init" in data:
            fresh = zero
        else:
            fresh = old is None or old.finished

        def is_next(other):
            expected = other.offset + other.last + 1
            return not zero and data.get("step", expected) == expected

        def chains_from(other):
            return self.chains and is_next(other) and other.tail == data["frame"]

        claimed = old is not None and not fresh and is_next(old)
        if self.chains:
            broken = claimed and not chains_from(old)
        else:
            broken = claimed and old.loaded and "step" not in data
        waiting = [e for n, e in self.waiting if n == name and not e.finished and chains_from(e)]
        if waiting and not (claimed and chains_from(old)):
            # Without ids, waiting episodes are searched only while observations seldom repeat.
            # Once they have repeated, the rules leave open when the buffer sees that they stopped.
            repeat = self.repeated or self._observations_repeat()
            if len(waiting) > 1 or ("id" not in data and repeat):
                raise Ambiguous
            episode, fresh = waiting[-1], False
            self.waiting.remove((name, episode))
        elif fresh or broken or old is None:
            episode = self._open(name, (source, lane))
            if broken:
                episode.offset, episode.started = old.offset, old.started
                fresh = follows_an_end and not data.keys() & {"step", "is_init"}
            elif fresh:
                episode.offset = data.get("step", 0)
        if old is not None and old is not episode and not old.finished:
            self.waiting.append((name, old))
        self.names[name] = episode
        if "step" in data:
            return episode, data["step"] - episode.offset
        if lane < 0 and ("id" not in data or data["id"] in self.known_ids):
            fresh = zero  # It was assigned, so no end came just before it.
        return episode, 0 if fresh else max(episode.last + 1, 1)

    def _open(self, name, lane):
        episode = Episode()
        episode.name, episode.previous = name, self.lanes.get(lane)
        if episode.previous:
            episode.previous.following = episode
        self.lanes[lane] = episode
        return episode

    def _split(self):
        """Wherever two stored steps do not chain, the steps up to there become an episode."""
        for record in sorted(self.slots.values(), key=lambda record: record.step):
            later, before = record.episode, record.at(-1)
            if self.chains and before and before.data["next_frame"] != record.data["frame"]:
                earlier = copy.copy(later)
                earlier.last, earlier.tail = before.step, before.data["next_frame"]
                earlier.finished, earlier.following, later.previous = False, later, earlier
                if earlier.previous:
                    earlier.previous.following = earlier
                steps = [step for step in later.records if step < record.step]
                earlier.records = {step: later.records.pop(step) for step in steps}
                for moved in earlier.records.values():
                    moved.episode = earlier
                self.waiting.append((earlier.name, earlier))

    def records(self):
        return [self.slots[slot] for slot in sorted(self.slots)]


def neighbour(record, direction, across):
    """The next record along, or why there is none: "edge" or "missing"."""
    if found := record.at(direction):
        return found
    if record.step != (record.episode.last if direction > 0 else 0):
        return "missing"
    other = record.episode.following if direction > 0 else record.episode.previous
    if not across or other is None or not other.records:
        return "edge"
    return other.records.get(0 if direction > 0 else other.last, "missing")


class Sequence:
    def __init__(
        self,
        learn_length,
        burn_in=0,
        bootstrap=0,
        stride=1,
        stride_from="episode",
        dilation=1,
        episode_boundary="pad",
        rollout_boundary="cross",
        short_sequence="pad",
        complete=False,
        layout="flat",
        frames=0,
    ):
        vars(self).update(locals())

    def side(self, record, direction):
        """The rest of the stretch, nearest first, and what ends it."""
        found = []
        while True:
            other = neighbour(record, direction, self.episode_boundary == "include_reset")
            if isinstance(other, str):
                return found, other
            if self.rollout_boundary != "cross" and other.rollout != record.rollout:
                return found, "cut"
            found.append(record := other)

    def window(self, anchor):
        """(record, valid) for each position."""
        d = self.dilation
        past = self.side(anchor, -1)[0][d - 1 :: d][: self.burn_in]
        future = self.side(anchor, 1)[0][d - 1 :: d][: self.learn_length + self.bootstrap - 1]
        valid = [*reversed(past), anchor, *future]
        left = [(valid[0], False)] * (self.burn_in - len(past))
        right = [(valid[-1], False)] * (self.learn_length + self.bootstrap - 1 - len(future))
        return left + [(record, True) for record in valid] + right

    def on_grid(self, anchor):
        counted = anchor.step
        if self.stride_from == "rollout":
            counted = 0
            while (earlier := anchor.at(-counted - 1)) and earlier.rollout == anchor.rollout:
                counted += 1
        return counted % self.stride == 0

    def can_start(self, anchor):
        past, end = self.side(anchor, -1)
        if not self.on_grid(anchor) or (
            end == "missing" and len(past) < self.burn_in * self.dilation
        ):
            return False
        return all(record.has_past(self.frames) for record, _ in self.window(anchor))

    def eligible(self, anchor):
        if not self.can_start(anchor):
            return False
        if self.complete:
            return all(valid for _, valid in self.window(anchor))
        span = (self.learn_length - 1) * self.dilation + 1
        past, (future, end) = self.side(anchor, -1)[0], self.side(anchor, 1)
        policy = self.rollout_boundary if end == "cut" else self.episode_boundary
        if len(past) + 1 + len(future) < span:
            if self.short_sequence == "drop":
                return False
            return policy != "stop" or not any(map(self.can_start, past))
        if policy != "stop" or 1 + len(future) >= span:
            return True
        previous_ends_at = anchor.step - self.stride + span - 1
        finished = end != "cut" and anchor.finishes()
        return (
            finished and self.stride <= self.learn_length and previous_ends_at < anchor.episode.last
        )


class Step:
    """Transition, NStep and Goal, and with `history` the geometric sampler's anchors."""

    def __init__(self, history=0, frames=0):
        self.need = history + frames

    def eligible(self, anchor):
        return anchor.has_past(self.need)

    def window(self, anchor):
        return [(anchor, True)]


class Trajectory:
    def __init__(self, partial=False, layout="flat", frames=0):
        self.partial, self.frames = partial, frames

    def eligible(self, anchor):
        if not self.partial:
            return anchor.step == 0 and anchor.finishes()
        return anchor.has_past(self.frames) and not any(
            r.has_past(self.frames) for r in anchor.run(-1)
        )

    def window(self, anchor):
        return [(record, True) for record in [anchor, *anchor.run(1)]]


class Slice:
    def __init__(self, length, strict=True, frames=0):
        self.length, self.strict, self.frames = length, strict, frames

    def eligible(self, anchor):
        if anchor.has_past(self.frames) and len(anchor.run(1)) >= self.length - 1:
            return True
        return not self.strict and Trajectory(True, frames=self.frames).eligible(anchor)

    def window(self, anchor):
        return [(record, True) for record in [anchor, *anchor.run(1)][: self.length]]


class Narrowed:
    """Another rule, on records that are "chosen", or whose run finishes, or both."""

    def __init__(self, rule, where=False, finished=False):
        self.rule, self.where, self.finished = rule, where, finished

    def __getattr__(self, name):
        return getattr(self.rule, name)

    def eligible(self, anchor):
        if self.where and not anchor.data["chosen"]:
            return False
        return self.rule.eligible(anchor) and (anchor.finishes() or not self.finished)


def geometric_window(anchor, history, max_future, k):
    window = []
    for offset in range(-history, max_future + 1):
        nearest = min(max(offset, -anchor.step), k)
        window.append((anchor.at(nearest), nearest == offset))
    return window


def n_step(anchor, n, gamma):
    """The last record reached, the number of steps, and the discounted reward."""
    steps = [anchor, *anchor.run(1)][:n]
    return steps[-1], len(steps), sum(gamma**i * r.data["reward"] for i, r in enumerate(steps))


def return_to_go(record, gamma):
    return sum(gamma**i * r.data["reward"] for i, r in enumerate([record, *record.run(1)]))


def offset(record, steps):
    """The record so many steps away or the nearest one, and whether that is padding."""
    nearest = min(max(steps, -record.step), len(record.run(1)))
    return record.at(nearest), nearest != steps


def starts(window):
    """For each position, the first record of the window that is of the same episode."""
    return [next(r for r, _ in window if r.episode is record.episode) for record, _ in window]


def stack(record, n):
    """The frames of the root's stack and of the next one, with "same" padding."""
    frames = [record.at(max(-back, -record.step)).data["frame"] for back in reversed(range(n))]
    return frames, [*frames[1:], record.data["next_frame"]]
