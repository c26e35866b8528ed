import pytest

from mixprep import OptionError
from mixprep.quantities import parse_bytes
from mixprep.storage.folder import Folder
from mixprep.storage.location import Address, Location, scrub, scrub_sentence, without_credentials


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("s3://KEY:ab/cd@bucket/x", "s3://bucket/x"),
        ("test=s3://KEY:ab+c@bucket/part-?.jsonl", "test=s3://bucket/part-?.jsonl"),
        ("https://ann:p@ss@example.com/a.csv?signature=1", "https://example.com/a.csv"),
        ("zip://a.csv::ftp://ann:secret@example.com/all.zip", "zip://a.csv::ftp://example.com/all.zip"),
        *(
            (kept, kept)
            for kept in [
                "data/part-?.jsonl",
                "/home/ann/a@b.csv",
                "s3://bucket/2024-01-01T10:30/ann@example.com.jsonl",
                "http://127.0.0.1:8000/a@b.csv",
                "hf://datasets/owner/set:en@v1",
            ]
        ),
    ],
)
def test_credentials_go_and_nothing_else(given, public):
    assert without_credentials(given) == public


def test_a_location_and_its_folder_print_no_credentials_and_keep_them_for_opening():
    url = "s3://KEY:ab/cd@bucket/x"
    for place in (Location.of(url), Folder.at(url), Folder.at(url) / "train"):
        assert "ab/cd" not in f"{place} {place!r}"
    assert Location.of(url).text == Folder.at(url).location == url


def test_a_published_message_loses_its_folders_and_a_template_stays_text():
    message = "3 rows, such as /home/ann/my data/a.jsonl, line 4, have a/b or </s>"
    assert scrub_sentence(message) == "3 rows, such as a.jsonl, line 4, have a/b or </s>"
    assert scrub({"chat_template": "/think {{ x }}/"}) == {"chat_template": "/think {{ x }}/"}
    assert scrub({"chat_template": "/home/ann/t.jinja"}) == {"chat_template": "t.jinja"}


@pytest.mark.parametrize(
    ("rest", "address", "inside"),
    [
        ("o/n", Address("o/n"), ""),
        ("o/n:en@v1/", Address("o/n", "en", "v1"), ""),
        ("o/n/data/*.parquet", Address("o/n"), "data/*.parquet"),
        ("o/n@refs/pr/3/a@b.csv", Address("o/n", None, "refs/pr/3"), "a@b.csv"),
        ("o/n@team%2Ftrial", Address("o/n", None, "team/trial"), ""),
    ],
)
def test_a_hub_url_names_a_dataset_and_a_path_in_it(rest, address, inside):
    assert Location.of(f"hf://datasets/{rest}").hub == (address, inside)
    assert Location.of(address.url).hub == (address, "")


@pytest.mark.parametrize(
    ("folder", "target", "way"),
    [
        ("/data/mix", "/data/web", "../web"),
        ("s3://bucket/a/mix", "s3://bucket/web", "../../web"),
        ("/data/mix", "s3://bucket/web", "s3://bucket/web"),
    ],
)
def test_the_way_from_a_folder_leads_back(folder, target, way):
    assert Location.of(target).relative_to(Location.of(folder)) == way
    assert Location.of(folder).join(way).resolve().text == target


@pytest.mark.parametrize("scheme", ["abfs", "abfss", "wasbs", "az"])
def test_azure_s_container_is_no_credential(scheme):
    url = f"{scheme}://box@account.dfs.core.windows.net/web"
    assert str(Location.of(url)) == str(Location.of(f"{url}?sig=SECRET")) == url
    assert str(Location.of(url).join("../chats")) == url.replace("/web", "/chats")
    assert str(Location.of(f"{scheme}://user:SECRET@box/web")) == f"{scheme}://box/web"


def test_sizes():
    sizes = ["50GB", "1.5 KiB", "200M", 1234, 2e9, "0"]
    assert [parse_bytes(size, "limit") for size in sizes] == [50 * 10**9, 1536, 2 * 10**8, 1234, 2 * 10**9, 0]
    for size in ("much", "-1GB", True):
        with pytest.raises(OptionError, match="such as 50GB"):
            parse_bytes(size, "limit")
