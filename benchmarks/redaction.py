"""What redaction changes in real code and prose, and how many made-up secrets it finds there.

    python -m benchmarks.redaction [FOLDER ...] [--megabytes 25] [--seed 1] [--show]

The standard library and the installed packages are always read. Any change to them counts as a false alarm, although
many are sample passwords and keys.
"""

import argparse
import collections
import random
import sysconfig
import time
from pathlib import Path

import pydantic

from backstay.core.redact import REDACTED, redact
from tests.core.made_up_secrets import KEYS, URLS, made_up

ENDINGS = {".py", ".js", ".mjs", ".ts", ".json", ".jsonl", ".md", ".rst", ".txt", ".yaml", ".yml", ".toml", ".sh"}
MAX_FILE = 200_000
PLANTED_EACH = 50
SETTINGS = ["{}", "401 Unauthorized for {}", "send('{}')", '{{"detail": "cannot use {}"}}', "Try {}, then stop."]


def sample(folder: Path, size: int, chance: random.Random) -> list[str]:
    """Return the starts of files picked at random, of about `size` characters together."""
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix in ENDINGS and "site-packages" not in path.relative_to(folder).parts and path.is_file()
    ]
    chance.shuffle(paths)
    texts = []
    for path in paths:
        with path.open(encoding="utf-8", errors="replace") as file:
            texts.append(file.read(MAX_FILE))
        size -= len(texts[-1])
        if size <= 0:
            break
    return texts


def report_false_alarms(folder: Path, texts: list[str], show: bool) -> None:
    started = time.process_time()
    results = [redact(text) for text in texts]
    speed = sum(map(len, texts)) / 1e6 / (time.process_time() - started)
    changed = []
    for text, result in zip(texts, results, strict=True):
        if result != text:
            known = set(text.split("\n"))
            changed += [line for line in result.split("\n") if line not in known]
    lines = sum(text.count("\n") + 1 for text in texts)
    print(f"{folder}: {len(texts):,} files, {lines:,} lines, {len(changed)} changed, {speed:.0f} MB/s")
    if show:
        for line in changed:
            at = line.find(REDACTED)
            print(f"    {line[max(0, at - 60) : at + 40].strip()!r}")


def report_misses(texts: list[str], chance: random.Random) -> None:
    missed: collections.Counter[str] = collections.Counter()
    kinds = KEYS | URLS
    for kind, pattern in kinds.items():
        for _ in range(PLANTED_EACH):
            whole, secret = made_up(pattern, chance)
            lines = chance.choice(texts).split("\n")
            at = chance.randrange(len(lines))
            around = [*lines[max(0, at - 3) : at], chance.choice(SETTINGS).format(whole), *lines[at : at + 3]]
            result = redact("\n".join(line[:1000] for line in around))
            if secret[:12] in result or secret[-12:] in result:
                missed[kind] += 1
    planted = len(kinds) * PLANTED_EACH
    print(f"Planted {planted:,} secrets of {len(kinds)} kinds. Missed {missed.total()}: {dict(missed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--megabytes", type=int, default=25, help="of each folder")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--show", action="store_true", help="print each changed line")
    options = parser.parse_args()
    chance, everything = random.Random(options.seed), []
    for folder in [Path(sysconfig.get_path("stdlib")), Path(pydantic.__file__).parent.parent, *options.folders]:
        texts = sample(folder, options.megabytes * 10**6, chance)
        report_false_alarms(folder, texts, options.show)
        everything += texts
    report_misses(everything, chance)


if __name__ == "__main__":
    main()
