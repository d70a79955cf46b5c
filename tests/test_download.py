"""Test corpus downloads against a loopback server, a mirror directory and a local Hub dataset."""

import hashlib
import io
import os
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest

from cnli_study.base.errors import StudyError
from cnli_study.config.corpus import Corpus
from cnli_study.data.corpus import build_corpus
from cnli_study.data.fetch import run_download_job

CONTENT = b'{"premise": "a", "hypothesis": "b", "label": "neutral"}\n'
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class FlakyFileHandler(BaseHTTPRequestHandler):
    """Serve `server.files`, truncating the first `server.failure_count` responses."""

    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path)
        if body is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        is_truncated = len(self.server.requests) <= self.server.failure_count
        return self.wfile.write(body[:10] if is_truncated else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time.sleep", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), FlakyFileHandler) as server:
        server.files, server.requests, server.failure_count = {"/a": CONTENT}, [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def download_file(tmp_path, file, mirror=None, offline=False):
    output = tmp_path / "cache" / "out.jsonl"
    spec = {"mirror": mirror and str(mirror), "offline": offline, "labels": {}}
    run_download_job(
        {**spec, "task": "nli", "file": {"mirror": "a.jsonl", **file}, "output": str(output)}
    )
    return output


def test_truncated_download_is_retried(tmp_path, server):
    server.failure_count = 2
    assert (
        download_file(tmp_path, {"url": f"{server.url}/a", "sha256": SHA256}).read_bytes()
        == CONTENT
    )
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("path", "checksum", "failure_count", "message"),
    [
        ("/a", {"sha256": SHA256}, 9, r"Could not fetch a.jsonl.*CNLI_STUDY_MIRROR.*make demo"),
        ("/gone", {"sha256": SHA256}, 0, "HTTP 404"),
        ("/a", {"sha256": "0" * 64}, 0, "Wrong checksum"),
        ("/a", {"git_blob": "0" * 40}, 0, "Wrong checksum"),
    ],
)
def test_failed_download_leaves_no_partial_file(
    tmp_path, server, path, checksum, failure_count, message
):
    server.failure_count = failure_count
    with pytest.raises(StudyError, match=message):
        download_file(tmp_path, {"url": server.url + path, **checksum})
    assert [file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size] == []


@pytest.mark.parametrize("scheme", ["ftp", "s3"])
def test_unsupported_scheme_is_named(tmp_path, server, scheme):
    url = server.url.replace("http", scheme) + "/a"
    with pytest.raises(StudyError, match=r"^Could not fetch.*`url` must start with http://"):
        download_file(tmp_path, {"url": url, "sha256": SHA256})


@pytest.mark.parametrize(
    ("proxy", "message"),
    [
        pytest.param(
            "socks5://user:secret@127.0.0.1:{port}",
            "pip install pysocks",
            marks=pytest.mark.skipif(bool(find_spec("socks")), reason="PySocks is installed"),
        ),
        ("http://user:secret@127.0.0.1:{port}x", "Invalid.*URL"),
    ],
)
def test_unusable_proxy_is_named(tmp_path, server, monkeypatch, proxy, message):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", proxy.format(port=server.server_port))
    with pytest.raises(StudyError, match=f"^Could not fetch.*{message}") as raised:
        download_file(tmp_path, {"url": f"{server.url}/a", "sha256": SHA256})
    assert "secret" not in str(raised.value)


def test_download_permissions_follow_umask(tmp_path, server):
    previous_umask = os.umask(0o002)
    try:
        path = download_file(tmp_path, {"url": f"{server.url}/a", "sha256": SHA256})
    finally:
        os.umask(previous_umask)
    assert path.stat().st_mode & 0o777 == 0o664


def test_git_blob_id_is_accepted_as_checksum(tmp_path, server):
    server.files["/a"] = b"hello\n"
    file = {"url": f"{server.url}/a", "git_blob": "ce013625030ba8dba906f756967f9e9ca394464a"}
    assert download_file(tmp_path, file).read_bytes() == b"hello\n"


def test_archive_is_downloaded_once_for_all_members(tmp_path, server):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("x/one", "1")
        archive.writestr("x/two", "2")
    server.files["/z.zip"] = buffer.getvalue()
    archive_config = {
        "url": f"{server.url}/z.zip",
        "sha256": hashlib.sha256(buffer.getvalue()).hexdigest(),
    }
    contents = [
        download_file(tmp_path, {"archive": archive_config, "member": member}).read_text()
        for member in ("x/one", "x/two")
    ]
    assert (contents, server.requests) == (["1", "2"], ["/z.zip"])


def test_mirror_is_preferred_and_verified(tmp_path, server):
    file = {"url": f"{server.url}/a", "sha256": SHA256}
    with pytest.raises(StudyError, match="`offline` is set"):
        download_file(tmp_path, file, mirror=tmp_path, offline=True)
    (tmp_path / "a.jsonl").write_bytes(CONTENT)
    assert download_file(tmp_path, file, mirror=tmp_path).read_bytes() == CONTENT
    (tmp_path / "a.jsonl").write_bytes(CONTENT * 2)
    with pytest.raises(StudyError, match="Wrong checksum"):
        download_file(tmp_path, file, mirror=tmp_path)
    assert server.requests == []


@pytest.mark.parametrize("response_body", [None, b"This page has moved."])
def test_hub_fallback_still_checks_row_count(tmp_path, server, monkeypatch, response_body):
    import datasets

    server.files["/gone"] = response_body
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    rows = {"premise": ["a ", "c"], "hypothesis": ["b", "d"], "label": [2, -1], "genre": ["x", "y"]}
    class_label = datasets.ClassLabel(names=["entailment", "neutral", "contradiction"])
    dataset = datasets.Dataset.from_dict(rows).cast_column("label", class_label)
    dataset.to_parquet(tmp_path / "repo" / "validation.parquet")
    file = {"url": f"{server.url}/gone", "sha256": SHA256}
    file |= {"hub": str(tmp_path / "repo"), "split": "validation"}
    path = download_file(tmp_path, file)
    table, metadata = build_corpus(
        Corpus(files=[{**file, "rows": 1}], extra={"genre": "genre"}), [path]
    )
    assert table[["premise", "label", "genre"]].to_numpy().tolist() == [["a", "contradiction", "x"]]
    assert metadata["dropped"] == {"unlabelled": 1}
    with pytest.raises(StudyError, match=r"has 1 labelled rows; expected 2"):
        build_corpus(Corpus(files=[{**file, "rows": 2}]), [path])
