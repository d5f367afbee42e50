import hashlib
import io
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pooch
import pytest

from lightning_fairmeta import EpisodicDataModule
from lightning_fairmeta.datasets.catalogue import BUILT_IN
from lightning_fairmeta.datasets.download import RemoteFile


@pytest.mark.parametrize(
    ("name", "rows", "tasks", "disc", "dbc", "digits"),
    [
        ("adult", 48_842, 41, 0.1945, 0.0431, 4),
        ("communities", 1_994, 46, 0.200, 0.049, 3),
        ("bank", 41_188, 50, 0.0281, 0.0067, 4),
    ],
)
def test_built_in_sets_have_their_known_label_statistics(name, rows, tasks, disc, dbc, digits, request):
    built_in = BUILT_IN[name]
    if built_in.remote:
        request.getfixturevalue("data_folder")
    table = built_in.load()
    y, s = table[built_in.target] == built_in.positive, table[built_in.sensitive] == table[built_in.sensitive].iloc[0]
    assert (len(table), len(EpisodicDataModule(name).describe())) == (rows, tasks)
    assert round(abs(y[s].mean() - y[~s].mean()), digits) == disc
    assert round(abs(np.cov(y, s, bias=True)[0, 1]), digits) == dbc


def feature_names(name, **options):
    return {column.name for column in EpisodicDataModule(name, **options).task_set.schema.encoder.columns}


def test_adult_occupation_has_14_tasks_and_neither_country_nor_weight():
    assert len(EpisodicDataModule("adult-occupation").describe()) == 14
    assert feature_names("adult-occupation").isdisjoint({"country", "fnlwgt", "sex", "occupation", "income"})


def test_no_feature_gives_away_the_label_or_the_group(data_folder):
    leaks = {"ViolentCrimesPerPop", "murders", "nonViolPerPop", "racepctblack", "racePctWhite", "fold", "PolicCars"}
    assert feature_names("communities").isdisjoint(leaks)
    assert feature_names("bank") - feature_names("bank", drop=["duration"]) == {"duration"}
    assert feature_names("bank").isdisjoint({"marital", "married"})


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


CONTENT = b"a,b\n1,2\n"
ARCHIVE = zipped("inner.zip", zipped("folder/rows.csv", CONTENT))
TRUNCATED = ARCHIVE[: len(ARCHIVE) // 2]
PACKED = zipped("rows.csv", CONTENT)


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A server on loopback that gives its ``answers`` in turn, and the file that it publishes."""
    answers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + 1 if body == TRUNCATED else len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    monkeypatch.delenv("FAIRMETA_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/rows.zip"
        yield answers, RemoteFile("rows.csv", hashlib.sha256(CONTENT).hexdigest(), url, "inner.zip")
        server.shutdown()


def test_a_file_downloads_once_with_a_progress_bar(publisher, capsys):
    answers, remote = publisher
    answers += [(200, ARCHIVE)] * 2
    assert remote.fetch().read_bytes() == remote.fetch().read_bytes() == CONTENT
    assert len(answers) == 1
    assert "100%" in capsys.readouterr().err


def test_a_file_may_lie_in_the_archive_itself(publisher):
    answers, remote = publisher
    answers.append((200, PACKED))
    assert replace(remote, inner_archive=None).fetch().read_bytes() == CONTENT


@pytest.mark.parametrize(
    "answer",
    [
        (404, b""),
        (200, TRUNCATED),
        (200, b"<html>" * 99),
        (200, zipped("inner.zip", zipped("rows.csv", b"other" * 99))),
        (200, zipped("other.zip", PACKED * 9)),
        (200, PACKED[:38] + b"\xff" * 4 + PACKED[42:]),
    ],
    ids=["absent", "truncated", "no archive", "other content", "other archive", "garbled"],
)
def test_a_broken_download_leaves_nothing_and_says_which_file_goes_where(publisher, answer, tmp_path):
    answers, remote = publisher
    answers += [answer, (200, ARCHIVE)]
    with pytest.raises(ValueError, match=r"download rows.csv.*put it in .*cache.*FAIRMETA_DATA"):
        remote.fetch()
    assert not list(tmp_path.glob("cache/*"))
    assert remote.fetch().read_bytes() == CONTENT


def test_the_users_folder_is_read_and_checked(publisher, tmp_path, monkeypatch):
    _, remote = publisher
    monkeypatch.setenv("FAIRMETA_DATA", str(tmp_path))
    (tmp_path / "rows.csv").write_bytes(CONTENT)
    assert remote.fetch() == tmp_path / "rows.csv"
    (tmp_path / "rows.csv").write_bytes(b"changed")
    with pytest.raises(ValueError, match="not the publisher's file"):
        remote.fetch()
