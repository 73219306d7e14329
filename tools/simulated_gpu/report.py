"""A simulated update as text."""

from tools.simulated_gpu.update import Update

_GIB = 2**30


def report(update: Update) -> str:
    lines = [
        f"{update.layers} layers on this rank; {update.microbatches} micro-batches of {update.tokens:,} tokens",
        "",
    ]
    lines.append(f"{'GiB':22}{'simulated':>10}{'planned':>10}{'error':>10}")
    sizes = {
        "peak": (update.peak, update.planned.peak),
        "activations": (update.activations, update.planned.activations),
    }
    for name, (simulated, planned) in sizes.items():
        lines.append(f"{name:22}{simulated / _GIB:10.2f}{planned / _GIB:10.2f}{planned / simulated - 1:+10.1%}")
    lines += ["", f"{'call':22}{'peak GiB':>10}{'kernels':>10}{'GB moved':>10}{'collectives':>13}{'waits':>7}"]
    for name, trace in update.traces.items():
        if trace.kernels or trace.waits:
            moved = sum(kernel.moved for kernel in trace.kernels) / 1e9
            counts = f"{trace.collectives.total():13,}{trace.waits.total():7,}"
            lines.append(f"{name:22}{trace.peak / _GIB:10.2f}{len(trace.kernels):10,}{moved:10,.1f}{counts}")
    lines += ["", "waits of the host"]
    lines += [f"{count:6,} x {wait.cause:16}{wait.line}" for wait, count in update.waits.most_common()]
    low, high = update.mfu
    lines += ["", f"estimated MFU on an H100, in the kernels of the policy's passes: {low:.0%} to {high:.0%}"]
    return "\n".join(lines)
