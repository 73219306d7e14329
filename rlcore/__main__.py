import os
import sys

if __name__ == "__main__":
    # `python -m` searches the working folder first, where a reward file called math.py would hide the real module.
    if sys.path[0] == os.getcwd():  # noqa: PTH109 (pathlib itself imports math)
        sys.path.append(sys.path.pop(0))
    from rlcore.cli.main import main

    sys.exit(main())
