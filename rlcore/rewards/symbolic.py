"""Whether two formulas are equal, as math-verify and SymPy judge it in a helper process.

SymPy can compute for hours on a short reply, and inside one call of C, where no signal handler runs. Only a process of
its own can be stopped then. The kernel ends the helper when a comparison has used `_CPU_SECONDS`. That is CPU time, so
a busy machine gives the same verdict as an idle one.
"""

import logging
import math
import os
import resource
import signal
import warnings
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

from rlcore.core.child_process import Channel, ChildProcess
from rlcore.rewards.results import Unavailable

NEAR = Fraction(1, 10)  # the relative error that partial accuracy allows
_CPU_SECONDS = 3.0
_MEMORY_BYTES = 4 * 2**30
_VARIABLES = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

_idle: list[ChildProcess] = []  # threads share it: `append` and `pop` are atomic
os.register_at_fork(after_in_child=_idle.clear)  # a forked child must not read its parent's replies


def equals_any(given: str, references: Sequence[str], or_near: bool) -> bool:
    """False also if the comparison uses up its CPU time or crashes: it has not shown the answer to be right."""
    for _ in range(2):
        helper = _idle_or_new_helper()
        try:
            helper.send((given, list(references), or_near))
            is_equal: bool = helper.receive()
        except EOFError:
            if helper.wait() in (-signal.SIGKILL, -signal.SIGTERM):  # someone else has ended it
                continue
            return False
        except BaseException:
            helper.kill()
            raise
        _idle.append(helper)
        return is_equal
    raise Unavailable("the process that compares formulas was killed twice")


def _idle_or_new_helper() -> ChildProcess:
    with suppress(IndexError):
        return _idle.pop()
    helper = ChildProcess(_serve, _VARIABLES)
    try:
        helper.receive()
    except EOFError:
        helper.kill()
        raise Unavailable("the process that compares formulas could not start") from None
    return helper


def _serve(parent: Channel) -> None:
    """The helper's main function."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the parser prints some of its errors
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    logging.disable()
    warnings.simplefilter("ignore")
    _compare(r"$\frac{2x}{\sqrt{4}}$", ["$x$"], False)  # so that imports count towards no comparison
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    with suppress(EOFError):
        parent.send("ready")
        while True:
            request = parent.receive()
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
            parent.send(_compare(*request))


def decimals_for(size: Fraction | None) -> int:
    """How many decimals must agree. With math-verify's fixed six, all small numbers would be equal."""
    if size is None:
        return 6
    magnitude = math.log10(abs(size.numerator)) - math.log10(size.denominator) if size else -9
    return 6 + max(0, -math.floor(magnitude) - 3)


def _compare(given: str, references: list[str], or_near: bool) -> bool:
    from math_verify import parse

    # math-verify's own time limits go by the clock.
    result = parse(given, parsing_timeout=None)
    for reference in references if result else ():
        with suppress(Exception):
            if _equal(parse(reference, parsing_timeout=None), result, or_near):
                return True
    return False


def _equal(wanted: list[Any], given: list[Any], or_near: bool) -> bool:
    from math_verify import verify
    from sympy import UnevaluatedExpr

    truth, number = _number(wanted[0]), _number(given[0])
    if truth is not None and number is not None:
        if or_near and abs(number - truth) <= abs(truth) * NEAR:
            return True
        # math-verify takes any two tiny numbers for equal. It also lets 10% stand for 10, which is left to it.
        if abs(number - truth) > abs(truth) / 100 and not any(each[0].has(UnevaluatedExpr) for each in (wanted, given)):
            return False
    if verify(wanted, given, float_rounding=decimals_for(truth), timeout_seconds=None):
        return True
    return bool(verify(_exact(wanted[0]), _exact(given[0]), timeout_seconds=None))


def _number(parsed: Any) -> Fraction | None:
    with suppress(Exception):
        if parsed.is_number and math.isfinite(value := float(parsed)):
            return Fraction(f"{value:.15g}")  # in decimals, so that 1.1 is exactly a tenth from 1
    return None


def _exact(parsed: Any) -> Any:
    """With fractions for its decimals, because 8.7 times 10^8 is not 870000000 in binary."""
    from sympy import Float, Rational

    return parsed.xreplace({number: Rational(str(number)) for number in parsed.atoms(Float)})
