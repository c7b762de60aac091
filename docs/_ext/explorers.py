"""The explorers' data, computed by the package when the site is built.

Each setting is computed by running the very code that the page offers for copying. The script in
``explorers.js`` only looks results up and draws them.
"""

from __future__ import annotations

import itertools
import json
from typing import Any

import torch
from docutils import nodes
from sphinx.util.docutils import SphinxDirective

WRITES = {
    "whole episodes": "data.reshape(-1).split([5, 3, 2, 6])",
    "two environments": "data.split(3, dim=1)",
    "shuffled": "data.reshape(-1)[order].split(8)",
}
SHUFFLE = "order = [0, 10, 6, 1, 13, 3, 8, 15, 5, 12, 2, 11, 9, 4, 14, 7]\n"
SIZES = {"no": 16, "yes": 13}
UNIT = {
    "burn_in": [0, 1, 2],
    "learn_length": [2, 3, 4],
    "bootstrap": [0, 1],
    "stride": [1, 2],
    "episode_boundary": ["pad", "stop", "include_reset"],
    "rollout_boundary": ["cross", "pad", "stop"],
    "short_sequence": ["pad", "drop"],
}
WINDOW_CODE = """\
import trajsampling as ts
from torchrl.data import LazyTensorStorage

rb = ts.ReplayBuffer(
    storage=LazyTensorStorage({size}),
    sampler=ts.SamplerWithoutReplacement(shuffle=False),
    sample_unit=ts.Sequence(
        {learn_length}, burn_in={burn_in}, bootstrap={bootstrap}, stride={stride},
        episode_boundary="{episode_boundary}",
        rollout_boundary="{rollout_boundary}",
        short_sequence="{short_sequence}",
        layout="batch_time",
    ),
)
data = ts.toy.environments([5, 3], [2, 6])
{shuffle}for write in {writes}:
    rb.extend(write)
if rb.can_sample():
    batch = rb.sample(16)  # every window, in the order of the slots
    print(ts.toy.spell(batch))
"""
# An anchor is ineligible for the first of these reasons that holds even with the given options
# relaxed, so the reasons too come from the package.
REASONS = [
    (
        "A step of its burn-in has been evicted, and missing history is never padded.",
        {"stride": 1, "short_sequence": "pad", "stop": "pad"},
    ),
    ("Its step is not divisible by the stride.", {"short_sequence": "pad", "stop": "pad"}),
    ('Its stretch is shorter than learn_length, and short_sequence is "drop".', {"stop": "pad"}),
    ('Its learning region runs past the end of its stretch, where the policy is "stop".', {}),
]

LAW = {
    "continuation_probability": [0.0, 0.5, 0.7, 0.8, 0.9, 0.97],
    "max_future": [2, 4, 8, 16],
    "history": [0, 3, 8],
}
LAW_CODE = """\
import trajsampling as ts
from torchrl.data import LazyTensorStorage

sampler = ts.GeometricTrajectoryWindowSampler(
    history={history}, max_future={max_future}, continuation_probability={continuation_probability}
)
rb = ts.ReplayBuffer(storage=LazyTensorStorage(60), sampler=sampler)
rb.extend(ts.toy.episodes(20, 20, 20))
batch = rb.sample(16)
print(batch.shape)
"""
DRAWS = 1000


def run(code: str) -> dict[str, Any]:
    names: dict[str, Any] = {"print": lambda *args: None}
    exec(code, names)
    return names


def settings_of(options: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [
        dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())
    ]


def key(setting: dict[str, Any]) -> str:
    return "|".join(
        f"{value:g}" if isinstance(value, float) else str(value) for value in setting.values()
    )


def relaxed(setting: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return {name: changes.get(name, changes.get(value, value)) for name, value in setting.items()}


def window_data() -> dict[str, Any]:
    options = {"write order": list(WRITES), "ring has wrapped": list(SIZES)} | UNIT
    stores: dict[str, Any] = {}
    found: dict[str, dict[int, str]] = {}
    errors = {}
    for setting in settings_of(options):
        order, wrapped = setting["write order"], setting["ring has wrapped"]
        fields = {
            "size": SIZES[wrapped],
            "writes": WRITES[order],
            "shuffle": SHUFFLE * (order == "shuffled"),
        }
        try:
            names = run(WINDOW_CODE.format_map(setting | fields))
        except ValueError as error:
            errors[key(setting)] = str(error)
            continue
        if f"{order}|{wrapped}" not in stores:
            records = names["rb"][:]["observation"].long().tolist()
            stores[f"{order}|{wrapped}"] = {"fields": fields, "records": records}
        found[key(setting)] = {}
        if (batch := names.get("batch")) is not None:
            # Per position, a hexadecimal slot and 0 padding, 1 burn-in, 2 learning, 3 bootstrap.
            region = (
                batch["burn_in_mask"] + 2 * batch["learning_mask"] + 3 * batch["bootstrap_mask"]
            )
            rows = zip(
                *(x.tolist() for x in (batch["anchor_index"][:, 0], batch["index"], region)),
                strict=True,
            )
            for anchor, slots, regions in rows:
                found[key(setting)][anchor] = "".join(
                    f"{s:x}{r}" for s, r in zip(slots, regions, strict=True)
                )

    results: dict[str, Any] = {}
    for setting in settings_of(options):
        if (windows := found.get(key(setting))) is not None:
            looser = [found[key(relaxed(setting, changes))] for _, changes in REASONS]
            results[key(setting)] = [
                windows.get(slot) or [slot in anchors for anchors in looser].index(False)
                for slot in range(SIZES[setting["ring has wrapped"]])
            ]
    start = ["two environments", "yes", 2, 3, 1, 1, "pad", "cross", "pad"]
    return {
        "options": options,
        "start": start,
        "code": WINDOW_CODE,
        "stores": stores,
        "results": results | errors,
        "reasons": [text for text, _ in REASONS],
    }


def distribution_data() -> dict[str, Any]:
    torch.manual_seed(0)
    results = {}
    for setting in settings_of(LAW):
        ratio, most, history = setting.values()
        rb = run(LAW_CODE.format_map(setting))["rb"]
        batches = [rb.sample(16) for _ in range(DRAWS)]
        offsets = torch.stack([batch["future_offset"][0, 0] for batch in batches])
        k = torch.arange(most + 1)
        law = ratio**k / (ratio**k).sum()
        # Given k, the anchor t is uniform over 0 .. 19 - k, and has j steps of history if t >= j.
        past = [(law * (1 - j / (20 - k)).clamp(min=0)).sum() for j in range(history, 0, -1)]
        series = {
            "offsets": torch.bincount(offsets, minlength=most + 1) / DRAWS,
            "exact offsets": law,
            "masks": torch.cat([batch["validity_mask"] for batch in batches]).float().mean(0),
            "exact masks": torch.tensor([*past, *law.flip(0).cumsum(0).flip(0)]),
        }
        results[key(setting)] = {
            name: [round(x, 4) for x in row.tolist()] for name, row in series.items()
        }
    return {
        "options": LAW,
        "start": [0.8, 8, 3],
        "code": LAW_CODE,
        "results": results,
        "draws": DRAWS,
    }


class Explorer(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        data = window_data() if self.name == "window-explorer" else distribution_data()
        text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
        html = (
            f'<div class="explorer" id="{self.name}-app">'
            f'<script type="application/json">{text}</script>'
            "<noscript>The explorer needs JavaScript.</noscript>"
            '<div class="controls"></div><div class="view"></div>'
            '<div class="highlight-python"><div class="highlight"><pre></pre></div></div></div>'
        )
        return [nodes.raw("", html, format="html")]


def setup(app: Any) -> None:
    app.add_directive("window-explorer", Explorer)
    app.add_directive("distribution-explorer", Explorer)
