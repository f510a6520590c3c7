"""Write docs/failures.md from the signatures: python -m rlslurm.diagnosis.manual > docs/failures.md"""

from itertools import groupby

from rlslurm.config.signatures import HOLE, FailureKind, Signatures, built_in

_HEAD = """\
# Failures

<!-- Generated from the signatures.toml files: python -m rlslurm.diagnosis.manual > docs/failures.md -->

    rlslurm why [RUN]            a run, or any Slurm job id; the default is the latest run
    rlslurm why --log FILE       any verl, Ray or Slurm log; - reads a pipe

`why` names the first cause, with its lines, its node and a fix. Where the script or the log shows the run's settings,
the fix has new values for them. It exits with 1 if it names a cause, 0 if there is none, and 2 on bad input.

| key of `--json` | value |
|---|---|
| `cause` | an id below; `"unknown"` for a failure that no rule knows; `null` for none, a cancelled job included |
| `summary`, `evidence` | one sentence, and the lines that show it |
| `fix`, `overrides`, `command` | what to do; the trainer's overrides in it; the `resume` line that applies them |
| `node`, `phase` | where it happened; a node is a name, or the address that Ray gave |
| `run`, `job_id`, `state`, `log` | what was looked at |
| `earlier_attempts` | `attempt`, `cause` and `summary` for up to nine before the last |

## How the cause is chosen

1. Only the last attempt counts, and in it only what follows the last training step. The job recovered from
   earlier errors.
2. The first line of a known kind wins. Dead actors and cancelled steps are never a cause.
3. A symptom, such as a collective's timeout, counts only if there is no cause and no earlier uncaught exception.
4. An ending, such as the time limit, counts only if nothing went wrong before it.
5. `sacct` decides where the log does not: out of memory, a failed node, a preemption, a log that could not be opened.
6. `nan-gradients` needs three of the last four steps, and is reported even for a run that completed.

Where a line says only that an import, a build or a container's start failed, the evidence begins with the lines that
say why. For an unknown exception that was raised from another, it begins with the first of the chain.

The wordings come from the programs' source and from public bug reports, and their kinds are model-labelled. Those of
GPUs, NPUs and fabrics are tested as text only, not on such hardware.

## The kinds

Every kind is explained. For a **retried** kind the job is requeued and resumes; the script does so a bounded number of
times, and only while attempts make progress. **Prevented** means that rlslurm keeps it from happening, or finds it
before training starts; plain `sbatch` runs neither `check` nor `prepare`.
"""

_TAIL = """
## Adding signatures

`why` reads the file that the site's `signatures` key names, then `~/.config/rlslurm/signatures.toml`, then
`./signatures.toml`. With `--log`, give the site as `--site`. Only the site's file shapes a script's retries.

```toml
[kinds.lustre-evicted]
summary = "Lustre evicted the node"
fix = "Tell the storage team about {target}."
lines = ["LustreError: {} was evicted by {target};"]
retry = "elsewhere"

[kinds.disk-full]
lines = ["project allowance used up"]
fix = "Ask for more space at the help desk."
```

A line is exact text that may be anywhere in a line of the log. In it `{}` is any text, `{N}` a whole number and
`{name}` a word that the fix can use. A known kind gains the lines that you give, and takes your other keys.

| key | meaning |
|---|---|
| `summary`, `fix` | what happened and what to do; a new kind needs both |
| `lines` | lines that show the kind |
| `hints` | lines that show it only if no other error follows |
| `cleared_by` | lines that show that the job recovered from it |
| `rank` | `cause` (the default), `symptom` or `ending`, as above |
| `states` | Slurm's states that mean this kind |
| `retry` | `no` (the default), `yes`, or `elsewhere` to exclude the node too |
| `watch` | the script's regular expression for it; by default from `lines`. With `retry = "no"` it forbids a retry |

`[marks]` extends the lists of lines that name no cause, such as `harmless = ["a line to ignore"]` and
`progress = ["iteration {N} done"]`. `[[waits]]` explains a reason code of a pending job.
"""
_RETRIES = {"yes": "Requeued and resumed.", "elsewhere": "Requeued and resumed, without the node."}


def _cell(text: str) -> str:
    return HOLE.sub(lambda hole: f"the {hole[1]}", text).replace("|", "\\|").replace("*", "\\*").replace("\\*`", "*`")


def _row(name: str, kind: FailureKind) -> str:
    ways = [way for way, holds in (("prevented", kind.prevented), ("retried", kind.retry != "no")) if holds]
    how = " ".join(filter(None, (kind.prevented, kind.retried or _RETRIES.get(kind.retry)))) or "`why` names it."
    cells = (f"`{name}`", kind.summary, ", ".join(ways) or "explained", how, kind.fix)
    return f"| {' | '.join(map(_cell, cells))} |"


def render(signatures: Signatures) -> str:
    lines = [_HEAD.rstrip("\n")]
    for stage, kinds in groupby(signatures.kinds.items(), lambda item: item[1].stage):
        lines += [
            "",
            f"### {stage}",
            "",
            "| id | what happened | what rlslurm does | how | if it happens |",
            "|---|---|---|---|---|",
        ]
        lines += [_row(name, kind) for name, kind in kinds]
    lines += ["", "## A pending job", "", "| Slurm's reason | meaning | cause |", "|---|---|---|"]
    for wait in signatures.waits:
        reason = wait.reason.removesuffix("|$").replace("|", "\\|")
        lines.append(f"| `{reason}` | {wait.summary} | {f'`{wait.cause}`' if wait.cause else 'none'} |")
    return "\n".join(lines) + "\n" + _TAIL


if __name__ == "__main__":
    print(render(built_in()), end="")
