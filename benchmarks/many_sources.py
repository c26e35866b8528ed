"""`mixprep mix` of many small raw sources, against the same rows as one source."""

import argparse
import json
import sys
from pathlib import Path

from harness import MIXPREP, TOKENIZERS, in_turns, machine, prose, scratch_folder, verdict, warm_tokenizer


def write_config(folder: Path, name: str, parts: list[bytes], tokenizer: Path) -> Path:
    sources = []
    for number, data in enumerate(parts):
        (folder / f"{name}{number}.jsonl").write_bytes(data)
        sources.append({"name": f"{name}{number}", "path": f"{name}{number}.jsonl"})
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"tokenizer": str(tokenizer), "sources": sources}))
    return path


def cut(text: bytes, count: int, size: int) -> list[bytes]:
    """That many runs of whole lines, each just over that size."""
    parts, start = [], 0
    for _ in range(count):
        stop = text.index(b"\n", start + size) + 1
        parts.append(text[start:stop])
        start = stop
    return parts


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tokenizer", choices=TOKENIZERS, default="llama3")
    parser.add_argument("--turns", type=int, default=5, help="how often each side runs")
    return parser


def compare(
    one_config: Path, many_config: Path, out: Path, turns: int, most_times: float | None = 1.5
) -> int:
    """Times both mixtures, and returns the exit status."""
    # The sources' cache lies in `out`, so each run tokenizes them again.
    options = ["--out", out / "mixture", "--cache-dir", out / "sources", "--json"]
    commands = [[*MIXPREP, "mix", config, *options] for config in (one_config, many_config)]
    one, many = in_turns(commands, out, turns)
    cached = sum(path.stat().st_size for path in (out / "sources").rglob("*") if path.is_file())
    results = [json.loads(run.out) for run in (one, many)]
    print(f"as one source: {one}")
    print(f"as {len(results[1]['mixture']['sources'])} sources: {many}, and {cached / 1e6:,.0f} MB of cache")
    same = results[0]["splits"]["train"]["tokens"] == results[1]["splits"]["train"]["tokens"]
    print(f"tokens: {'the same' if same else 'DIFFERENT'}")
    met = verdict("times the time of one source", many.seconds / one.seconds, at_most=most_times)
    return 0 if met and same else 1


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--sources", type=int, default=30)
    parser.add_argument("--bytes", type=int, default=1_000_000, help="of each source")
    arguments = parser.parse_args()
    print(f"{arguments.sources} sources of {arguments.bytes:,} bytes, {arguments.tokenizer}; {machine()}")
    with scratch_folder() as folder:
        tokenizer = warm_tokenizer(arguments.tokenizer, folder)
        parts = cut(prose(), arguments.sources, arguments.bytes)
        one = write_config(folder, "one", [b"".join(parts)], tokenizer)
        many = write_config(folder, "many", parts, tokenizer)
        # A tiny source's own cost is far more than its rows', so no ratio is a target there.
        return compare(
            one, many, folder / "out", arguments.turns, 1.5 if arguments.bytes >= 1_000_000 else None
        )


if __name__ == "__main__":
    sys.exit(main())
