"""Runs clang-tidy on source files, with the flags of a build. Started by `./dev lint`.

clang-tidy spends about 10 s on LibTorch's declarations in each translation unit. So the files of
one target are checked together. They are pasted into one file rather than included, because some
checks look only at the main file.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CONFIG = Path(__file__).resolve().parent.parent / ".clang-tidy"
INCLUDED_SOURCE = re.compile(r'^#include "(.*\.cpp)"', re.MULTILINE)


@dataclass
class Unit:
    sources: list[Path]
    flags: list[str]


def flags_of(command: str) -> list[str]:
    words = shlex.split(command)
    flags = words[1 : words.index("-o")]
    if "clang" in Path(words[0]).name:
        return flags
    # clang reads neither g++'s precompiled header nor all of its warning options.
    if "-include" in flags:
        del flags[flags.index("-include") : flags.index("-include") + 2]
    return [*flags, "-Wno-unknown-warning-option"]


def read_units(build: Path, wanted: set[Path]) -> list[Unit]:
    """Return a unit per target and set of flags, of the wanted files, which leave the set."""
    units: dict[tuple[str, ...], Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        included = INCLUDED_SOURCE.findall(file.read_text()) if file.parent.name == "Unity" else []
        sources = [path for name in included or [file] if (path := Path(name).resolve()) in wanted]
        wanted.difference_update(sources)
        if sources:
            flags = flags_of(entry["command"])
            target = entry["command"].rpartition(" -o ")[2].partition(".dir/")[0]
            units.setdefault((target, *flags), Unit([], flags)).sources.extend(sources)
    return list(units.values())


def library_flags(build: Path) -> list[str]:
    entries = json.loads((build / "compile_commands.json").read_text())
    return next(flags_of(e["command"]) for e in entries if "accel.dir/Unity" in e["command"])


def paste(sources: list[Path]) -> tuple[str, list[str]]:
    """Return the files as one text, and the place that each of its lines came from."""
    lines, places = [], []
    earlier_includes: set[str] = set()
    for source in sources:
        own = source.read_text().splitlines()
        lines += ["" if line in earlier_includes else line for line in own]
        places += [f"{source}:{number + 1}" for number in range(len(own))]
        earlier_includes.update(line for line in own if line.startswith("#include"))
    return "\n".join(lines) + "\n", places


def run_tidy(*arguments: str) -> tuple[bool, str]:
    command = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.returncode == 0, re.sub(r"(?m)^\d+ warnings? generated\.\n", "", result.stdout)


def check(unit: Unit) -> tuple[bool, str]:
    text, places = paste(sorted(unit.sources))  # CMake's order changes with the set of folders.
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as file:
        file.write(text)
        file.flush()
        folders = dict.fromkeys(f"-iquote{source.parent}" for source in unit.sources)
        # The build checks shadowing. Here, files would shadow each other's names.
        passed, output = run_tidy(file.name, "--", *unit.flags, *folders, "-Wno-shadow")
    return passed, re.sub(rf"{re.escape(file.name)}:(\d+)", lambda m: places[int(m[1]) - 1], output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    arguments = parser.parse_args()
    wanted = {file.resolve() for file in arguments.files if file.suffix == ".cpp"}
    units = read_units(arguments.build, wanted)
    # A file that this build leaves out gets the flags of the library.
    units += [Unit([file], library_flags(arguments.build)) for file in wanted]
    units.sort(key=lambda unit: -sum(source.stat().st_size for source in unit.sources))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [pool.submit(check, unit) for unit in units]

        for run in runs:
            print(run.result()[1], end="", flush=True)
    return 0 if all(run.result()[0] for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
