"""The targets and the headline comparisons, worked out from a saved result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

SAMPLE, WRITE = "Sample, 1,000,000 records", "Write 64 then sample, 1,000,000 records"
PRIORITIZED = "Prioritized sequences: sample then update"
WIDE, SINGLE = "Write one step of 4,096 environments", "Write one step, sample 256 transitions"
FRAGMENTED, OURS = "TorchRL SliceSampler, fragmented", ("ts sequence", "ts geometric")
CHUNKS = [f"Two images and 16 actions, batch of {size}" for size in (64, 256)]
STATES, RETURNS, VIEWS = (
    "R2D2 with a stored LSTM state",
    "Returns-to-go",
    "Write 64 records beside views",
)
NUMPY, DQN = "ts, NumPy values", "A CartPole DQN loop"
SHARDS, MIXES = "Ray shards", "200 windows from buffers of one process"
ARRAYS, BESIDE_ARRAYS = "ArrayStorage", "Arrays in memory, bytes a record beside them"
SMALL, LARGE = ", 100,000 records", ", 1,000,000 records"


class Figures:
    def __init__(self, results: dict[str, Any]) -> None:
        self.results = results

    def ratio(self, job: str, over: str, under: str) -> float:
        return self.results[job][over]["median"] / self.results[job][under]["median"]

    def added(self, job: str, more: str, less: str) -> float:
        """The microseconds that one case takes beyond another."""
        return self.results[job][more]["median"] - self.results[job][less]["median"]

    def growth(self, *jobs: str) -> float:
        """The worst ratio between a case at a million records and at a tenth of that."""
        return max(
            self.ratio(job, name, name.replace(LARGE, SMALL))
            for job in jobs
            for name in self.results[job]
            if name.endswith(LARGE)
        )

    def checking(self, *, images: bool) -> list[float]:
        jobs = [job for job in self.results if job.startswith("Checking joins")]
        jobs = [job for job in jobs if job.endswith("images") == images]
        return [self.ratio(job, "checked", "trusted") for job in jobs]

    def targets(self) -> Iterator[tuple[str, list[float], float]]:
        """What is compared, the measured values, and the most that they should be."""
        ratio, results = self.ratio, self.results
        for title, job, ours, peer, most in (
            ("Sample 64 windows of 41 steps", SAMPLE, "ts sequence", "flashbax", 0.7),
            ("Write 64 records, then sample", WRITE, "ts sequence", "flashbax", 0.7),
            ("Prioritized sample and update", PRIORITIZED, "ts", "cpprb", 0.9),
            ("32 frame stacks", "Frame stacks", "ts", "cpprb", 1),
            ("One step of NumPy values in, 256 transitions out", SINGLE, NUMPY, "cpprb", 1),
            ("Two images and 16 actions", CHUNKS[0], "Offsets", "two index_selects", 1.5),
            ("A whole CartPole DQN loop", DQN, "ts", "NumPy ring", 1.1),
            (WIDE, WIDE, "ts", "TorchRL", 1.25),
        ):
            yield f"{title}, over {peer}", [ratio(job, ours, peer)], most
        in_memory = [job for job in results if job.startswith("Arrays in memory")]
        yield (
            "ArrayStorage over TensorStorage: transitions / 3-step returns / windows / stacks",
            [ratio(job, ARRAYS, "TensorStorage") for job in in_memory if job != BESIDE_ARRAYS],
            1.25,
        )
        yield (
            "HIQL's batch, over plain NumPy",
            [ratio("HIQL, batch of 1,024", ARRAYS, "NumPy")],
            0.5,
        )
        files = [f"Two images and 16 actions from {n}" for n in ("HDF5", "HDF5 with gzip", "Zarr")]
        yield (
            "Action chunks from HDF5 / HDF5 with gzip / Zarr, over a slice for each window",
            [ratio(job, ARRAYS, "a slice for each window") for job in files],
            1,
        )
        yield (
            "A CartPole step with recording, over a loop that adds the same record",
            [ratio("A CartPole step", "recording", "add, the same record")],
            1,
        )
        calls = [results["Python calls"][n]["value"] for n in ("Sequence sample", "add of a dict")]
        yield "Python calls in a Sequence sample / in an add", calls, 35
        yield (
            "Checking joins, writes of 1 / 64 / 1,024 / 4,096 vectors: over trusting the labels",
            self.checking(images=False),
            1.1,
        )
        state = ratio(STATES, "AtStart", "no state")
        yield "R2D2 with an LSTM state through AtStart, over no state", [state], 1.2
        views = [
            ratio(VIEWS, name, "no view") for name in ("four views", "four views, sampled once")
        ]
        yield "A write beside four views, unsampled / sampled once, over no view", views, 1.05

        sizes = [f"{10**power:,} records" for power in (5, 6, 7)]
        scaling = [job for job in results if job.startswith("Scaling")]
        steps = [ratio(job, sizes[i + 1], sizes[i]) for job in scaling for i in (0, 1)]
        others = "Write 64 then sample, other samplers and units", "Priorities: write 64 then draw"
        worst = max(*steps, self.growth(*others))
        yield "Write then sample: worst growth for ten times the records", [worst], 1.5
        yield (
            "Hard writes: worst growth for ten times the records",
            [self.growth("Hard writes")],
            1.5,
        )
        slowest = max(row["max"] for row in results["Hard writes"].values())
        yield "Hard writes: the slowest call, in ms", [slowest / 1e3], 20
        ids = f"4,000 ids 75,025 apart{LARGE}", f"4,000 consecutive ids{LARGE}"
        yield "Ids 75,025 apart, over consecutive ones", [ratio("Hard writes", *ids)], 1.5
        first = [
            ratio("Priorities: the first draw", f"{name}{LARGE}", f"64 steps, padded{LARGE}")
            for name in ("64 steps, include_reset", "1,000 steps, include_reset")
        ]
        yield "First prioritized draw of 64 / 1,000 steps across resets, over padded", first, 1.5

        alone, cached, compiling = (
            row["median"] / 1e6 for row in results["A new process"].values()
        )
        yield "Compiling, in seconds", [compiling - cached], 30
        yield (
            "A later process's first sample, in seconds after TorchRL's imports",
            [cached - alone],
            1.5,
        )

    def comparisons(self) -> Iterator[tuple[str, list[float]]]:
        ratio, results = self.ratio, self.results
        gathers = [ratio(SAMPLE, name, f"index_select, {name[3:]} rows") for name in OURS]
        yield "Sample: time over index_select of the same rows", gathers
        stock = {
            k: row for k, row in results[SAMPLE].items() if "TorchRL" in k and not row["wrong"]
        }
        best = min(stock, key=lambda name: stock[name]["median"])
        yield (
            "Sample: speed-up over TorchRL's fastest exact sampler",
            [ratio(SAMPLE, best, n) for n in OURS],
        )
        for peer in (FRAGMENTED, "TorchRL Sequence, 2-D"):
            yield f"Write then sample: speed-up over {peer}", [ratio(WRITE, peer, n) for n in OURS]
        for peer in ("TorchRL PrioritizedSampler, Sequence", "TorchRL PrioritizedSliceSampler"):
            yield f"Prioritized: speed-up over {peer}", [ratio(PRIORITIZED, peer, "ts")]
        helper = ratio("Frame stacks", "TorchRL CatFrames helper", "ts")
        yield "Frame stacks: speed-up over TorchRL's helper", [helper]
        yield (
            "Frames stored once, a sample / a write of one step: time over frames stored twice",
            [
                ratio(job, "ts, store_next=False", "ts")
                for job in ("Frame stacks", "Write one step of frames")
            ],
        )
        yield f"{SINGLE}: speed-up over a stock buffer", [ratio(SINGLE, "TorchRL", "ts")]
        yield (
            "Geometric windows, alone / after a write: time over flashbax",
            [ratio(job, "ts geometric", "flashbax") for job in (SAMPLE, WRITE)],
        )
        yield (
            f"{DQN} with a gradient step at every step: time over a NumPy ring",
            [ratio(f"{DQN}, a gradient step at every step", "ts", "NumPy ring")],
        )
        yield (
            "dumps of a storage that is 1% full: share of the time for a full one",
            [ratio("dumps of a storage of a million slots", "1% full", "100% full")],
        )
        rates = results["Samples per second"]
        yield (
            "Samples per second during a dumps: share of the rate without one",
            [rates["during a dumps"]["value"] / rates["alone"]["value"]],
        )
        yield (
            "Checking joins, writes of 1 / 64 images: time over trusting the labels",
            self.checking(images=True),
        )
        both = [
            ratio("Prefetch beside a learner", f"both, {name}", "learner alone")
            for name in ("in turn", "with prefetch=2")
        ]
        yield "A learner that samples in turn / with prefetch: time over the learner alone", both
        memory = [row["value"] for row in results["Bytes of index and labels per record"].values()]
        yield "Bytes of index and labels per record, least / most", [min(memory), max(memory)]
        yield (
            "Bytes per record that a buffer on an ArrayStorage adds to its arrays",
            [results[BESIDE_ARRAYS][ARRAYS]["value"]],
        )

    def loop(self) -> Iterator[tuple[str, list[float]]]:
        """Microseconds in ten steps of the DQN loop, with our buffer and with the ring."""
        spent = self.results["Microseconds in a block of the DQN loop"]
        for title, name in (("Ten writes", "add"), ("One sample", "sample"), ("Everything", "all")):
            yield title, [spent[f"{who}, {name}"]["value"] for who in ("ts", "NumPy ring")]

    def fields(self) -> Iterator[tuple[str, list[float]]]:
        ratio = self.ratio
        yield (
            "Two images and 16 actions, batch of 64 / 256: speed-up of Offsets over a Sequence",
            [ratio(job, "Sequence", "Offsets") for job in CHUNKS],
        )
        yield (
            "Two images and 16 actions with keys=, batch of 64 / 256: time over a bare gather",
            [ratio(job, "Offsets, only those keys", "two index_selects") for job in CHUNKS],
        )
        yield (
            "R2D2 with an LSTM state: speed-up of AtStart over reading it at every position",
            [ratio(STATES, "read in full", "AtStart")],
        )

        def added(case: str, field: str = "ReturnToGo") -> float:
            return self.added(RETURNS, f"{case} steps, {field}", f"{case} steps, plain") / 1e3

        yield (
            "ReturnToGo, windows of 1 / 20 / 100 in episodes of 1,000: added ms",
            [added(f"{length} of 1,000") for length in (1, 20, 100)],
        )
        yield (
            "ReturnToGo, windows of 20 in episodes of 100 / 1,000 / 27,000: added ms",
            [added(f"20 of {episode:,}") for episode in (100, 1000, 27_000)],
        )
        yield (
            "A sum for each position, windows of 20 in episodes of 1,000: added ms",
            [added("20 of 1,000", "a sum for each position")],
        )

    def shards(self) -> Iterator[tuple[str, list[float]]]:
        """How much is done in a second, with one shard and with two."""
        for title, work, amounts in (
            ("Records written, 64 a call", "write 64 records to each", (64, 128)),
            ("Records written, 4,096 a call", "write 4,096 records to each", (4096, 8192)),
            ("Windows drawn, 64 from each shard", "sample 64 windows from each", (64, 128)),
            (
                "Batches of 64 windows, drawn and updated",
                "sample 64 windows in all, then update",
                (1, 1),
            ),
        ):
            rows = [self.results[SHARDS][f"{name}: {work}"] for name in ("one shard", "two shards")]
            yield title, [1e6 * n / row["median"] for n, row in zip(amounts, rows, strict=True)]

    def hundred_shards(self) -> Iterator[tuple[str, list[float]]]:
        """The learner's milliseconds for each member of a Mix, and so the batches a second."""
        times = self.results[f"{SHARDS}: the learner's CPU time"]
        both, empty = (
            times[f"two shards: {work} each"]
            for work in ("sample 1 window from", "an empty call to")
        )
        for title, each in (
            ("A buffer in the learner's process", self.added(MIXES, "Mix of 100", "Mix of 1") / 99),
            ("A Ray actor", both["median"] / 2),
            ("A Ray actor that is sent an empty call", empty["median"] / 2),
        ):
            yield title, [each / 1e3, 1e6 / (100 * each)]

    def by_batch_size(self) -> Iterator[tuple[str, float, list[float]]]:
        """Each job, our microseconds for a batch of one, and our time over the peer's by size."""
        for job, rows in self.results.items():
            if job.startswith("By batch size: "):
                ours, theirs = list(rows)[::2], list(rows)[1::2]
                ratios = [self.ratio(job, *pair) for pair in zip(ours, theirs, strict=True)]
                title = f"{job.partition(': ')[2]}, over {theirs[0].partition(',')[0]}"
                yield title, rows[ours[0]]["median"], ratios
