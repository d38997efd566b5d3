"""The installed command: `nanomage train ...` runs train.py, and so on."""

import importlib
import sys
from pathlib import Path

SCRIPTS = ("train", "eval", "report", "play", "sweep", "check")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        asked = sys.argv[1:] in (["-h"], ["--help"])
        print(f"usage: nanomage {{{','.join(SCRIPTS)}}} [--help] ...", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    sys.path.insert(0, str(Path(__file__).parent))  # the files import each other by their flat names
    script = sys.argv.pop(1)
    sys.argv[0] = f"nanomage {script}"
    importlib.import_module(script).main()


if __name__ == "__main__":
    main()
