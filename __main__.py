"""Every command starts here, `python train.py` as well as `nanomage train`. Flags are checked before torch loads."""

import importlib
import importlib.util
import sys
from pathlib import Path

if "nanomage" not in sys.modules:  # a script in a clone. Its folder becomes the package, so its files are what runs
    HERE = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != HERE]  # or ours would hide a user's
    spec = importlib.util.spec_from_file_location("nanomage", HERE / "__init__.py")
    assert spec and spec.loader
    sys.modules["nanomage"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["nanomage"])

from nanomage.errors import one_line
from nanomage.runner.commands import COMMANDS


def run(command: str, words: list[str]) -> None:
    with one_line():
        asked = COMMANDS[command](words)
        importlib.import_module(f"nanomage.{command}").main(asked)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        asked = sys.argv[1:] in (["-h"], ["--help"])
        print(f"usage: nanomage {{{','.join(COMMANDS)}}} [--help] ...", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    command = sys.argv.pop(1)
    sys.argv[0] = f"nanomage {command}"
    run(command, sys.argv[1:])


if __name__ == "__main__":
    if script := globals().get("SCRIPT"):
        sys.argv[0] = script
        run(Path(script).stem, sys.argv[1:])
    else:
        main()
    sys.exit()
