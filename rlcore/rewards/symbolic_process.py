"""The helper process that compares formulas through math-verify. It is run as a script, and imports nothing of ours.

Each line of its input is one comparison. The kernel ends the process when a comparison has used `CPU_SECONDS`. That
is CPU time, so a busy machine gives the same verdict as an idle one.
"""

import json
import logging
import math
import os
import resource
import signal
import sys
import warnings
from contextlib import suppress
from fractions import Fraction
from typing import Any

CPU_SECONDS = 3.0
NEAR = Fraction(1, 10)
_MEMORY_BYTES = 4 * 2**30


def decimals_for(size: Fraction | None) -> int:
    """How many decimals must agree. With math-verify's fixed six, all small numbers would be equal."""
    if size is None:
        return 6
    magnitude = math.log10(abs(size.numerator)) - math.log10(size.denominator) if size else -9
    return 6 + max(0, -math.floor(magnitude) - 3)


def _equals_any(given: str, references: list[str], or_near: bool) -> bool:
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


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the parser prints some of its errors
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    logging.disable()
    warnings.simplefilter("ignore")
    _equals_any(r"$\frac{2x}{\sqrt{4}}$", ["$x$"], False)  # imports, which count towards no comparison
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    with suppress(BrokenPipeError):
        replies.write(b"ready\n")
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            replies.write(b"%d\n" % _equals_any(*json.loads(line)))


if __name__ == "__main__":
    main()
