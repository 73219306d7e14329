"""Run one update of a recipe on one simulated GPU, and report its memory, kernels, waits and estimated MFU.

    python -m tools.simulated_gpu gpus_8 --gpus 8 --rank 4
    python -m tools.simulated_gpu gsm8k model=qwen3_8b parallel.tp=2 parallel.pp=2 --layers 4

It needs g++, and no GPU. Exits with 1 if a real GPU would refuse an operation.
"""

import argparse
import shutil
import sys

from tools.simulated_gpu import native
from tools.simulated_gpu.job import Job


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return number


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tools.simulated_gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=_positive, help="of the job; by default the fewest that its layout needs")
    parser.add_argument("--memory", dest="memory_gib", type=_positive, default=80, help="GiB, to size micro-batches by")
    parser.add_argument("--rank", type=int, default=0, help="the one to simulate")
    parser.add_argument("--layers", type=_positive, help="fewer than the model's make it faster")
    parser.add_argument("--prompt-tokens", type=_positive, help="as for `rlcore plan`")
    parser.add_argument("--reply-tokens", type=_positive, help="as for `rlcore plan`")
    options = vars(parser.parse_intermixed_args())
    job = Job(overrides=tuple(options.pop("overrides")), **options)
    if not shutil.which(native.COMPILER):
        parser.error(f"{native.COMPILER} is not installed")
    native.start()

    from rlcore.core.errors import UserError
    from tools.simulated_gpu.report import report
    from tools.simulated_gpu.update import simulate_update

    try:
        print(report(simulate_update(job)))
    except UserError as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
