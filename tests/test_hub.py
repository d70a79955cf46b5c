"""Test fetching a model from a fake Hugging Face Hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from transformers import AutoModel, AutoTokenizer

from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_digest, compute_sha256, read_json
from cnli_study.domain.model_files import compute_model_fingerprint, list_weight_files
from cnli_study.domain.tasks import NLI
from cnli_study.model.fetch import run_fetch_model_job
from cnli_study.model.loading import load_model
from tiny import write_model

COMMIT = "a" * 40
CODE_COMMIT, NEXT_CODE_COMMIT = "b" * 40, "c" * 40
CODE = {
    "modeling.py": """
from transformers import BertForSequenceClassification
from .configuration import CustomConfig

class CustomClassifier(BertForSequenceClassification):
    config_class = CustomConfig
""",
    "configuration.py": """
from transformers import BertConfig
from .constants import VERSION

class CustomConfig(BertConfig):
    model_type = "custom"
    code_version = VERSION
""",
    "tokenization.py": """
from transformers import BertTokenizer
from .constants import VERSION

class CustomTokenizer(BertTokenizer):
    code_version = VERSION
""",
    "constants.py": "VERSION = 1",
}
MODEL_AUTO_MAP = {
    "AutoConfig": "lab/code--configuration.CustomConfig",
    "AutoModelForSequenceClassification": "lab/code--modeling.CustomClassifier",
}
TOKENIZER_AUTO_MAP = {"AutoTokenizer": [None, "lab/code--tokenization.CustomTokenizer"]}


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """Serve a sharded model, and yield the server state that a test sets to cause failures."""
    model_directory = write_model(tmp_path / "source")
    AutoModel.from_pretrained(model_directory).save_pretrained(
        model_directory, max_shard_size="14KB"
    )
    (model_directory / "model.safetensors").unlink(missing_ok=True)
    files = {path.name: path.read_bytes() for path in sorted(model_directory.iterdir())}
    state = SimpleNamespace(files=files, truncated_file=None, is_gated=False, is_unavailable=False)
    # The files of lab/code by commit, and the commits that successive requests for `main` resolve to.
    state.code_by_commit, state.main_commits = {}, []

    class HubRequestHandler(BaseHTTPRequestHandler):
        """Implements the Hub's endpoints for file listings, model information and downloads."""

        def do_GET(self):
            file_name, status, headers = (
                self.path.rpartition("/")[2],
                200,
                {"X-Repo-Commit": COMMIT},
            )
            if state.is_unavailable:
                status, body = 403, b"{}"
            elif "/tree/" in self.path:
                entries = (
                    {
                        "type": "file",
                        "path": name,
                        "size": len(content),
                        "oid": hashlib.sha1(content).hexdigest(),
                    }
                    for name, content in files.items()
                )
                body = json.dumps(list(entries)).encode()
            elif self.path.startswith("/api/"):
                body = json.dumps(
                    {
                        "id": "lab/model",
                        "sha": COMMIT,
                        "siblings": [{"rfilename": name} for name in files],
                    }
                ).encode()
            elif state.is_gated:
                status, body, headers = 401, b"{}", {"X-Error-Code": "GatedRepo"}
            elif self.path.startswith("/lab/code/"):
                commit = self.path.split("/")[-2]
                if commit == "main":
                    commit = state.main_commits[0]
                    state.main_commits = state.main_commits[1:] or [commit]
                body = state.code_by_commit[commit].get(file_name, "").encode()
                headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
                if not body:
                    status, headers["X-Error-Code"] = 404, "EntryNotFound"
            else:
                body = files[file_name]
                headers["ETag"] = hashlib.sha1(body).hexdigest()
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(b"" if file_name == state.truncated_file else body)

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    base_url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": base_url,
        "HUGGINGFACE_CO_URL_TEMPLATE": base_url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_ETAG_TIMEOUT": 60,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.chdir(tmp_path)
    yield state
    server.shutdown()


def fetch_shards(output_directory="fetched"):
    """Run the fetch job, and return the content of each weight shard by file name."""
    options = {"allow_pickle": False, "trust_remote_code": False}
    run_fetch_model_job(
        {"model": "lab/model", "sha256": None, "task": "nli", "output": output_directory, **options}
    )
    return {path.name: path.read_bytes() for path in Path(output_directory).glob("*.safetensors")}


def test_interrupted_download_resumes(fake_hub):
    shards = {
        name: content for name, content in fake_hub.files.items() if name.endswith(".safetensors")
    }
    assert len(shards) > 1
    fake_hub.truncated_file = max(shards)
    with pytest.raises(StudyError, match="same command to resume the download"):
        fetch_shards()
    fake_hub.is_unavailable = True
    with pytest.raises(StudyError, match="could not fetch"):
        fetch_shards()
    assert not Path("fetched").exists()
    fake_hub.truncated_file, fake_hub.is_unavailable = None, False
    assert fetch_shards() == shards
    fake_hub.is_unavailable = True
    assert fetch_shards("from the cache") == shards


def test_gated_model_error_suggests_login(fake_hub):
    fake_hub.is_gated = True
    with pytest.raises(StudyError, match=r"gated.*hf auth login"):
        fetch_shards()


def test_download_succeeds_with_very_long_timeout(fake_hub):
    environment = {
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_ENDPOINT": constants.ENDPOINT,
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    spec = {"model": "lab/model", "allow_pickle": False, "trust_remote_code": False}
    code = f"import cnli_study.model.hub as hub; print(hub.download_snapshot({spec}))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    assert (
        Path(output.decode().strip(), "config.json").read_bytes() == fake_hub.files["config.json"]
    )


@pytest.fixture
def code_hub(fake_hub, tmp_path, monkeypatch):
    """Also serve two commits of lab/code, which differ only in an imported module."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", f"{tmp_path}/modules")
    monkeypatch.setattr(sys, "path", [*sys.path])
    next_code = CODE | {"constants.py": "VERSION = 2"}
    fake_hub.code_by_commit = {CODE_COMMIT: dict(CODE), NEXT_CODE_COMMIT: next_code}
    fake_hub.main_commits = [CODE_COMMIT]
    yield fake_hub
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def update_config(hub, file_name, **changes):
    hub.files[file_name] = json.dumps(json.loads(hub.files[file_name]) | changes).encode()


def fetch_model(output_directory="fetched", trust_remote_code=True):
    spec = {"model": "lab/model", "sha256": None, "task": "nli", "allow_pickle": False}
    run_fetch_model_job(spec | {"output": output_directory, "trust_remote_code": trust_remote_code})
    return Path(output_directory)


OFFLINE_SCRIPT = """
import shutil
from pathlib import Path
from transformers import AutoTokenizer
from cnli_study.domain.runs import Execution
from cnli_study.domain.tasks import NLI
from cnli_study.model.classifier import Classifier
from cnli_study.model.runtime import Runtime

runtime = Runtime(Execution(trust_remote_code=True), "fp32")
fetched, checkpoint = Path("fetched"), Path("checkpoint")
classifier = Classifier.from_pretrained(fetched, runtime, NLI)
classifier.save_checkpoint(checkpoint, classifier.model.state_dict(), fetched)
shutil.rmtree(fetched)
model = Classifier.from_checkpoint(checkpoint, runtime, NLI, fetched).model
tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=True)
print(type(model).__name__, model.config.code_version, tokenizer.code_version)
"""


def test_external_code_is_pinned_and_loads_offline(code_hub):
    update_config(code_hub, "config.json", model_type="custom", auto_map=MODEL_AUTO_MAP)
    update_config(code_hub, "tokenizer_config.json", auto_map=TOKENIZER_AUTO_MAP)
    code_hub.files["constants.py"] = b"VERSION = 0"  # The model has a module of the same name.
    code_hub.main_commits = [CODE_COMMIT, NEXT_CODE_COMMIT]  # `main` moves during the fetch.
    model_directory = fetch_model()
    assert read_json(model_directory / "source.json")["code_revisions"] == {"lab/code": CODE_COMMIT}
    assert (model_directory / "constants.py").read_text() == "VERSION = 0"
    environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("empty").absolute())}
    output = subprocess.check_output(
        [sys.executable, "-c", OFFLINE_SCRIPT], env=os.environ | environment, text=True
    )
    assert output.splitlines()[-1] == "CustomClassifier 1 1"


@pytest.mark.parametrize(
    ("file_name", "changes"),
    [
        ("config.json", {"model_type": "custom", "auto_map": MODEL_AUTO_MAP}),
        ("tokenizer_config.json", {"auto_map": TOKENIZER_AUTO_MAP}),
        ("tokenizer_config.json", {"auto_map": TOKENIZER_AUTO_MAP["AutoTokenizer"]}),
    ],
)
def test_fingerprint_covers_external_imports(code_hub, file_name, changes):
    update_config(code_hub, file_name, **changes)
    fingerprint = compute_model_fingerprint(fetch_model())
    code_hub.is_unavailable = True
    assert compute_model_fingerprint(fetch_model("cached")) == fingerprint
    code_hub.is_unavailable, code_hub.main_commits = False, [NEXT_CODE_COMMIT]
    assert compute_model_fingerprint(fetch_model("updated")) != fingerprint


def test_fingerprint_without_external_code_is_unchanged(code_hub):
    code_hub.files["train.py"] = b"pass"
    model_directory = fetch_model()
    config = json.loads(code_hub.files["config.json"])
    del config["transformers_version"]
    weight_digests = [compute_sha256(path) for path in list_weight_files(model_directory)]
    assert compute_model_fingerprint(model_directory) == compute_digest(config, weight_digests)
    assert "code_revisions" not in read_json(model_directory / "source.json")


def test_external_code_requires_opt_in(code_hub):
    update_config(code_hub, "config.json", model_type="custom", auto_map=MODEL_AUTO_MAP)
    with pytest.raises(StudyError, match="trust_remote_code: true"):
        fetch_model(trust_remote_code=False)
    assert [path.name for path in Path("cache").glob("models--*")] == ["models--lab--model"]


def test_missing_external_module_fails_fetch(code_hub):
    update_config(code_hub, "config.json", model_type="custom", auto_map=MODEL_AUTO_MAP)
    del code_hub.code_by_commit[CODE_COMMIT]["modeling.py"]
    with pytest.raises(StudyError, match=r"modeling\.py of lab/code"):
        fetch_model()
    assert not Path("fetched").exists()


def test_unfetched_code_error_suggests_refetch(code_hub):
    update_config(code_hub, "config.json", auto_map=MODEL_AUTO_MAP)
    model_directory = fetch_model(trust_remote_code=False)
    code_hub.is_unavailable = True
    with pytest.raises(StudyError, match=r"lab/code that was not fetched\. Delete"):
        load_model(model_directory, NLI, trust_remote_code=True)


def test_external_code_can_be_local_directory(code_hub):
    Path("code").mkdir()
    for name, source in CODE.items():
        Path("code", name).write_text(source)
    auto_map = {"AutoTokenizer": [None, "code--tokenization.CustomTokenizer"]}
    update_config(code_hub, "tokenizer_config.json", auto_map=auto_map)
    model_directory = fetch_model()
    revisions = read_json(model_directory / "source.json")["code_revisions"]
    assert revisions["code/constants.py"] == compute_sha256(Path("code/constants.py"))
    shutil.rmtree("code")
    assert AutoTokenizer.from_pretrained(model_directory, trust_remote_code=True).code_version == 1
