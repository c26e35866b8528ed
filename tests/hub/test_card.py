from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from mixprep import mix
from mixprep.errors import DataError
from mixprep.findings import Finding, Option, warnings_in
from mixprep.publishing.bundle import rebuild_files
from mixprep.publishing.front_matter import Section, merge_card, split_card
from mixprep.remote.opening import open_dataset
from mixprep.remote.pushed import detach, scrub_finding, scrub_tokenizer_file
from mixprep.storage.location import scrub
from tests.conftest import ROOT
from tests.factories import PYTHIA, write_jsonl
from tests.hub.client import load


def section(rows=5, text="Text.", license=None):
    return Section("default", text, {"train": "data/*"}, {"train": rows}, {"train": 9}, None, [], license)


@pytest.mark.parametrize(
    ("rows", "size"), [(999, "n<1K"), (1000, "1K<n<10K"), (2_000_000, "1M<n<10M"), (10**12, "n>1T")]
)
def test_the_size_category(rows, size):
    assert split_card(merge_card("", section(rows)))[0]["size_categories"] == [size]


def test_a_licence_is_stated_only_if_somebody_gave_it():
    assert "licen" not in merge_card("", section())
    card = merge_card("", section(license="mit"))
    assert split_card(merge_card(card, section(6)))[0]["license"] == "mit"


def test_a_source_that_is_no_longer_used_leaves_the_metadata():
    first = replace(section(text="[a/b](https://example.com/a/b)"), sources=["a/b"])
    card = merge_card("---\nsource_datasets: [original]\n---\n", first)
    assert split_card(card)[0]["source_datasets"] == ["original", "a/b"]
    assert split_card(merge_card(card, section()))[0]["source_datasets"] == ["original"]


def test_a_card_that_needs_no_change_keeps_every_byte():
    card = merge_card("---\r\ntags: mine\r\n---\r\nHello\r\n", section()).replace("tags:", "# A note\ntags:")
    assert split_card(card)[0]["tags"] == ["mine", "mixprep"] and "Hello\r\n" in card
    assert merge_card(card, section()) == card


def test_a_mark_in_users_text_does_not_end_the_block():
    card = merge_card("", section(text="a\n<!-- mixprep:end default -->\nleft over"))
    assert "left over" not in merge_card(card, section())


@pytest.mark.parametrize("card", ["---\na: [\n---\n", "<!-- mixprep:begin default -->\nMy text"])
def test_a_broken_card_is_not_written_over(card):
    with pytest.raises(DataError, match="README"):
        merge_card(card, section())


def test_users_text_stays_text(hub, machine, cli, repo, tmp_path):
    odd = "a|b `c` <script>*d*</script> [e](f): {{ 1 }}"
    write_jsonl(tmp_path / "rows.jsonl", [{odd: 1, "yes": "no"}])
    config = write_jsonl(
        tmp_path / "mix.json", [{"sources": [{"name": odd, "path": "rows.jsonl", "license": odd}]}]
    )
    cli("mix", config, "--out", tmp_path / "mixed")
    machine.cli("push", tmp_path / "mixed", repo, "--workers", 1)
    metadata, body = split_card(hub.repos[repo].files()["README.md"].decode())
    html = MarkdownIt().enable("table").render(body)
    assert html.count(f"<td><code>{odd.replace('<', '&lt;').replace('>', '&gt;')}</code></td>") == 3
    assert "<script" not in html and "license" not in metadata
    assert machine.call(load, repo)["train"] == [{odd: 1, "yes": "no", "source": odd, "source_row": 0}]


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("/home/ann/data/posts.jsonl", "posts.jsonl"),
        ("test=/home/ann/my data/", "test=my data"),
        ("~/data/*.jsonl", "*.jsonl"),
        ("file:///home/ann/a.csv", "a.csv"),
        ("../../home/ann/a.csv", "a.csv"),
        ("zip://a.csv::/home/ann/all.zip", "zip://a.csv::all.zip"),
        ("https://ann:p@ss@example.com/a.csv?signature=1#2", "https://example.com/a.csv"),
        ("test=s3://KEY:se/cret@bucket/a?.csv", "test=s3://bucket/a?.csv"),
        ("s3://bucket/a.csv?X-Amz-Credential=a/b", "s3://bucket/a.csv"),
        ("token=hf_" + "a" * 34, "token=TOKEN"),
        *((kept, kept) for kept in ["data/a.csv", "owner/set:en@v1", "hf://datasets/owner/set@v1/a.csv"]),
    ],
)
def test_paths_and_credentials_are_scrubbed(given, public):
    assert scrub({"sources": [{"path": given}]}) == {"sources": [{"path": public}]}
    assert scrub(public) == public


def test_text_that_only_looks_like_a_path_stays():
    assert scrub({"query_format": "/r/{subreddit}"}) == {"query_format": "/r/{subreddit}"}
    name, config = "tokenizer/tokenizer_config.json", b'{"sep_token": "/s/"}'
    assert scrub_tokenizer_file(name, config) == config
    leaky = b'{"sep_token": "/s/", "vocab_file": "/home/ann/vocab.txt", "token": "secret"}'
    assert scrub_tokenizer_file(name, leaky).split() == [b"{", b'"sep_token":', b'"/s/"', b"}"]


@pytest.mark.parametrize(
    "option",
    [
        {"where": {"subreddit": ["/r/x", "~/y"]}},
        {"where": "url = 'file:///a/b'"},
        {"template_vars": ["mode=/no_think"]},
        {"template_vars": {"mode": "/no_think"}},
        {"role_names": ["user=/u/ann"]},
    ],
)
def test_values_of_the_data_are_not_taken_for_paths(option):
    source = {"path": "/home/ann/a.jsonl"} | option
    assert scrub({"sources": [source]}) == {"sources": [{"path": "a.jsonl"} | option]}


def test_values_of_the_data_still_lose_credentials():
    given = {
        "where": "url = 'https://ann:pw@a.org/b?sig=1' AND n > 1",
        "template_vars": ["key=hf_" + "a" * 34],
    }
    assert scrub(given) == {"where": "url = 'https://a.org/b' AND n > 1", "template_vars": ["key=TOKEN"]}


def test_a_pushed_mixture_has_its_where_and_no_local_folder(tiny, tmp_path):
    rows = [{"text": text, "sub": "/r/x"} for text in ("a", "", "b")]
    source = {"path": str(write_jsonl(tmp_path / "a.jsonl", rows)), "where": {"sub": ["/r/x"]}}
    mix({"tokenizer": str(tiny), "sources": [source]}, tmp_path / "mixed")
    pushed = detach(open_dataset(tmp_path / "mixed").manifest)
    assert "- /r/x" in rebuild_files(pushed, [])["mixture.yaml"]
    assert "such as a.jsonl, line 2" in warnings_in(pushed.findings)[0]
    assert str(tmp_path) not in repr(pushed)


def test_every_part_of_a_finding_is_scrubbed():
    def finding(file, url):
        words = (f"see {file} and {url}, or give ", Option("map", f"{file}:f"), Option("exclude", (file,)))
        return Finding("code", words, place=f"{file}, line 2", subjects=(f"source '{file}'",))

    private = finding("/home/ann/a.py", "s3://KEY:SECRET@bucket/b")
    assert scrub_finding(private) == finding("a.py", "s3://bucket/b")


def test_a_mixture_s_card_counts_the_drops_of_its_sources(cli, data, tmp_path):
    sources = [
        {"name": "short", "path": data, "where": "length <= 10"},
        {"name": "long", "path": data, "where": "length > 10"},
    ]
    mix({"sources": sources}, tmp_path / "mixed")
    card = cli("push", tmp_path / "mixed", "me/mixed", "--dry-run", "--no-plots", "--json").json["card"]
    assert "| `train` | 120 | `where` 60 | 60 |" in Path(card).read_text()


def test_both_pad_ids_are_named(cli, tokenize):
    path = tokenize(ROOT / "examples/data/posts.jsonl", "--preset", "cleanrl-pythia", tokenizer=PYTHIA).path
    card = Path(cli("push", path, "me/tldr", "--dry-run", "--no-plots", "--json").json["card"]).read_text()
    assert "Batches are padded with id 1," in card
    assert "padded already, with `[PAD]`, id 50277" in card
