"""How often a short file is read right, by Backstay and by two detectors alone.

    python -m benchmarks.code_pages [--locales /usr/share/locale]

The texts are the translated messages of the programs on this machine. charset-normalizer must be installed.
"""

import argparse
import collections
import functools
import gettext
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import chardet
import charset_normalizer

from backstay.core.text import text_of

LANGUAGES = {
    "cp1250": "cs pl hu",
    "cp1251": "ru uk bg",
    "cp1252": "de fr es pt_BR sv it",
    "cp1253": "el",
    "cp1254": "tr",
    "cp1255": "he",
    "cp1256": "ar",
    "cp1257": "lt lv",
    "cp1258": "vi",
    "cp866": "ru",
    "cp874": "th",
    "koi8-r": "ru",
    "koi8-u": "uk",
    "iso8859-2": "pl cs",
    "iso8859-5": "ru",
    "iso8859-7": "el",
    "iso8859-15": "fr",
    "shift_jis": "ja",
    "euc-jp": "ja",
    "gbk": "zh_CN",
    "big5": "zh_TW",
    "euc-kr": "ko",
    "utf-8": "de ru ja",
    "utf-16": "ru ja",
    "utf-16-le": "de ru ja",
    "utf-16-be": "de ru",
    "utf-32": "ru",
    "utf-32-le": "ja",
}
FILES_OF_A_KIND = 5
CODE = Path(argparse.__file__).read_text("ascii", "ignore")


def by_chardet(data: bytes) -> str:
    return data.decode(chardet.detect(data, compat_names=False)["encoding"] or "ascii", "replace")


def by_charset_normalizer(data: bytes) -> str:
    return str(charset_normalizer.from_bytes(data).best())


READERS: dict[str, Callable[[bytes], str | None]] = {
    "Backstay": text_of,
    "chardet": by_chardet,
    "charset-normalizer": by_charset_normalizer,
}


@functools.cache
def messages(folder: Path) -> list[str]:
    found: list[str] = []
    for path in sorted(folder.glob("LC_MESSAGES/*.mo")):
        if path.name.startswith("iso_") or len(found) > 2500:  # those are lists of names
            continue
        try:
            with path.open("rb") as file:
                catalog = vars(gettext.GNUTranslations(file))["_catalog"]
        except (ValueError, IndexError):  # a catalog with a malformed header
            continue
        found += [text.strip() for text in catalog.values() if 25 < len(text) < 120 and text.isprintable()]
    return [text for text in found if not text.isascii()]


def files(lines: list[str], chance: random.Random) -> Iterator[tuple[str, str]]:
    def some(count: int) -> str:
        return "\n".join(chance.sample(lines, count)) + "\n"

    for _ in range(FILES_OF_A_KIND):
        yield "1 line", some(1)
        yield "3 lines", some(3)
        yield "10 lines", some(10)
        yield "3 lines amid 2.5 kB of code", CODE[3000:4500] + "\n" + some(3) + CODE[5000:6000]
    yield "3 lines after 300 kB of code", (CODE * 4)[:300_000] + "\n" + some(3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--locales", type=Path, default=Path("/usr/share/locale"))
    locales, chance = parser.parse_args().locales, random.Random(2)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for encoding, languages in LANGUAGES.items():
        for language in languages.split():
            known = messages(locales / language)
            lines = [line for line in known if line.encode(encoding, "replace").decode(encoding) == line]
            if len(lines) < 10:
                print(f"There are too few messages in {language} for {encoding}.")
                continue
            for kind, text in files(lines, chance):
                counts[kind]["files"] += 1
                for name, read in READERS.items():
                    counts[kind][name] += read(text.encode(encoding)) == text
    for kind, count in counts.items():
        print(f"{kind}: {dict(count)}")


if __name__ == "__main__":
    main()
