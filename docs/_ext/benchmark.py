"""The speed page's tables and plot, drawn from the benchmark's saved result."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from docutils import nodes
from matplotlib.figure import Figure
from sphinx.util.docutils import SphinxDirective
from tables import table
from targets import PRIORITIZED, SAMPLE, WRITE, Figures

RESULTS = Path(__file__).parents[2] / "benchmarks/results.json"


def _shown(values: list[float]) -> str:
    return " / ".join(f"{value:.2f}" if value < 10 else f"{value:.0f}" for value in values)


def target_table(saved: dict[str, Any]) -> str:
    rows = []
    for title, values, most in Figures(saved["results"]).targets():
        met = " / ".join("met" if value <= most else "missed" for value in values)
        rows.append([title, _shown(values), f"{most:g}", met])
    return table(["Work", "Measured", "At most", "Result"], rows)


def _measured(figures: Iterable[tuple[str, list[float]]]) -> str:
    return table(["Work", "Measured"], [[title, _shown(values)] for title, values in figures])


def comparison_table(saved: dict[str, Any]) -> str:
    return _measured(Figures(saved["results"]).comparisons())


def field_table(saved: dict[str, Any]) -> str:
    return _measured(Figures(saved["results"]).fields())


def shard_table(saved: dict[str, Any]) -> str:
    rows = [
        [title, *(f"{float(f'{rate:.3g}'):,.0f}" for rate in rates)]
        for title, rates in Figures(saved["results"]).shards()
    ]
    return table(["In a second", "One shard", "Two shards"], rows)


def hundred_table(saved: dict[str, Any]) -> str:
    rows = [
        [title, *(_shown([value]) for value in values)]
        for title, values in Figures(saved["results"]).hundred_shards()
    ]
    return table(["Member", "The learner's ms for each", "On paper, batches a second at 100"], rows)


def loop_table(saved: dict[str, Any]) -> str:
    figures = Figures(saved["results"]).loop()
    rows = [[title, *(f"{time:,.0f}" for time in times)] for title, times in figures]
    return table(["Ten steps of the loop", "ts, µs", "NumPy ring, µs"], rows)


def batch_table(saved: dict[str, Any]) -> str:
    rows = [
        [title, f"{fixed:.0f}", *(_shown([ratio]) for ratio in ratios)]
        for title, fixed, ratios in Figures(saved["results"]).by_batch_size()
    ]
    return table(["Work", "Batch of 1, µs", "Batch of 1", "Usual", "4 × usual", "16 × usual"], rows)


def all_tables(saved: dict[str, Any]) -> str:
    html = ""
    for title, figures in saved["results"].items():
        if all("value" in row for row in figures.values()):
            shown = table(
                ["Case", "Value"], [[name, str(row["value"])] for name, row in figures.items()]
            )
        else:
            rows = [
                [
                    name,
                    f"{row['median']:,.0f}",
                    f"{row['p25']:,.0f}–{row['p75']:,.0f}",
                    f"{row['max']:,.0f}",
                ]
                + ["" if row["wrong"] is None else f"{row['wrong']:.0%}"]
                for name, row in figures.items()
            ]
            shown = table(["Contender", "Median, µs", "Quartiles", "Slowest", "Wrong"], rows)
        html += f"<details><summary>{escape(title)}</summary>{shown}</details>"
    return html


def plot(saved: dict[str, Any]) -> str:
    figure = Figure(figsize=(7.5, 7.5), layout="constrained")
    jobs = {job: saved["results"][job] for job in (SAMPLE, WRITE, PRIORITIZED)}
    axes = figure.subplots(3, sharex=True, height_ratios=[len(rows) for rows in jobs.values()])
    for ax, (job, figures) in zip(axes, jobs.items(), strict=True):
        for y, (name, row) in enumerate(figures.items()):
            colour = (
                "#0072B2" if name.startswith("ts") else "#D55E00" if row["wrong"] else "#555555"
            )
            ax.plot([row["p25"], row["p75"]], [y, y], color=colour)
            ax.plot(row["median"], y, "X" if row["wrong"] else "o", color=colour)
            wrong = f", {row['wrong']:.0%} wrong" if row["wrong"] else ""
            ax.text(row["p75"] * 1.12, y, f"{row['median']:,.0f}{wrong}", va="center", size=9)
        ax.set(xscale="log", xlim=(50, 1e6), ylim=(len(figures) - 0.4, -0.6))
        ax.set_yticks(range(len(figures)), list(figures), size=9)
        ax.set_title(job, size=10, loc="left")
        ax.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("microseconds per call: median and quartiles")
    figure.savefig(image := io.BytesIO(), dpi=150)
    alt = "Time per call of each contender at a million records. The tables below give the numbers."
    encoded = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{alt}" src="data:image/png;base64,{encoded}">'


def setting(saved: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in saved["versions"].items())
    gpu = f"GPU: {saved['gpu']}." if saved["gpu"] else "There was no GPU, so CUDA is unmeasured."
    return "<p>" + escape(f"Measured on {saved['hardware']}, with {versions}. {gpu}") + "</p>"


class Benchmark(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        self.env.note_dependency(str(RESULTS))
        parts = {"targets": target_table, "comparisons": comparison_table, "batches": batch_table}
        parts |= {"fields": field_table, "shards": shard_table, "hundred": hundred_table}
        parts |= {"tables": all_tables, "plot": plot, "setting": setting, "loop": loop_table}
        return [
            nodes.raw("", parts[self.arguments[0]](json.loads(RESULTS.read_text())), format="html")
        ]


def setup(app: Any) -> None:
    app.add_directive("benchmark", Benchmark)
