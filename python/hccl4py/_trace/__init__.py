"""From the ranks' trace files to a timeline and a summary."""

from __future__ import annotations

from pathlib import Path

from . import files, renumbering, summary, timeline


def merge(directory: Path, output: Path, *, latest_job_only: bool) -> str:
    """Write the timeline, and return the summary. Raises OSError."""
    traces, notes = files.read_all(directory)
    if latest_job_only and len(latest := files.latest_job(traces)) != len(traces):
        notes.append(f"left out {len(traces) - len(latest)} file(s) of other jobs")
        traces = latest
    calls = files.latest_calls(traces)
    notes += renumbering.renumber(calls)
    timeline.write(calls, output)
    total = sum(trace.total for trace in traces)
    kept = f"the last {len(calls):,} of " if len(calls) < total else ""
    opening = f"wrote {output}, for ui.perfetto.dev: {kept}{total:,} calls"
    return "\n".join([opening, *notes, *summary.summarise(calls)])
