"""Loading media, against a loopback server of the test's own and with a stubbed resolver."""

import hashlib
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.media import MediaAccess
from dyn_cli.frontend.media import download
from dyn_cli.frontend.media.loader import MediaLoader
from dyn_cli.frontend.media.source import MediaSource
from dyn_cli.frontend.memory_budget import MemoryBudget, MemoryReservation
from tests.support.media import to_data_url

ALLOWED = MediaAccess(("Media.test",))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["host"], self.path))
        name, _, rest = self.path[1:].partition("/")
        if name == "hang":
            self.server.released.wait()
            return
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(name, 200))
        self.send_header("location", rest if name == "to" else "/loop")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(b"x" * 2000 if name == "large" else b"picture")

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    async def resolve_host(host):
        return ["127.0.0.1"]

    monkeypatch.setattr(download, "resolve_host", resolve_host)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.released = [], threading.Event()
        server.host = f"media.test:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.released.set()
        server.shutdown()


async def load(*urls, access=ALLOWED, kind="image", timeout_s=60):
    limits = SimpleNamespace(
        max_media_items=3,
        max_media_size=1000,
        max_image_pixels=9,
        media_timeout_s=timeout_s,
        max_audio_duration_s=1,
    )
    sources = [MediaSource(kind, url, f"item[{n}]") for n, url in enumerate(urls)]
    return await MediaLoader(limits, MemoryReservation(MemoryBudget(2**20))).load(sources, access)


async def test_a_url_is_downloaded_once_from_the_checked_address(site):
    items = await load(*[f"http://{site.host}/to//a.png"] * 2)
    assert [(item.data, item.param) for item in items] == [
        (b"picture", f"item[{n}]") for n in (0, 1)
    ]
    assert items[0].digest == hashlib.sha256(b"picture").hexdigest()
    assert site.requests == [(site.host, "/to//a.png"), (site.host, "/a.png")]


async def test_a_private_address_is_never_connected_to(site):
    with pytest.raises(InvalidRequest, match=r"item\[0\] is on media.test, which has a private"):
        await load(f"http://{site.host}/a.png", access=MediaAccess())
    assert site.requests == []


@pytest.mark.parametrize(
    ("path", "words", "num_requests"),
    [
        ("to/http://other.test:{port}/a.png", "not among --allowed-media-domains", 1),
        ("to/file:///a.png", "valid http or https URL", 1),
        ("loop", "redirected more than 3 times", 4),
        ("missing", "HTTP 404", 1),
        ("large", "--dyn-max-media-size", 1),
    ],
)
async def test_a_bad_download_is_rejected(site, path, words, num_requests):
    with pytest.raises(InvalidRequest, match=words):
        await load(f"http://{site.host}/{path.format(port=site.server_port)}")
    assert len(site.requests) == num_requests


async def test_a_download_that_hangs_times_out(site):
    with pytest.raises(InvalidRequest, match="--dyn-media-timeout"):
        await load(f"http://{site.host}/hang", timeout_s=0.1)


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.0.1"),
        *("100.64.0.1", "224.0.0.1", "::1", "fe80::1", "fd00::1", "fec0::1", "::ffff:10.0.0.1"),
        *("64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"),
    ],
)
def test_an_address_off_the_internet_is_not_public(address):
    assert not download.is_public(address)


def test_an_address_on_the_internet_is_public():
    assert all(map(download.is_public, ["93.184.216.34", "2606:2800::1", "64:ff9b::5db8:d822"]))


async def test_only_files_inside_the_allowed_directory_are_read(tmp_path):
    (inside := tmp_path / "media").mkdir()
    (inside / "a b.png").write_bytes(b"picture")
    (tmp_path / "secret").write_bytes(b"secret")
    (inside / "link").symlink_to(tmp_path / "secret")
    access = MediaAccess(directory=str(inside))
    assert (await load((inside / "a b.png").as_uri(), access=access))[0].data == b"picture"
    for name in ("../secret", "link", "../missing"):
        with pytest.raises(InvalidRequest, match="is outside"):
            await load(f"file://{inside}/{name}", access=access)


@pytest.mark.parametrize(("kind", "words"), [("audio", "is damaged"), ("video", "is not an MP4")])
async def test_a_playlist_is_not_followed(site, kind, words):
    segment = f"http://127.0.0.1:{site.server_port}/a.ts"
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{segment}"
    with pytest.raises(InvalidRequest, match=words):
        await load(to_data_url(playlist.encode()), kind=kind)
    assert site.requests == []


async def test_the_number_of_items_is_limited():
    with pytest.raises(InvalidRequest, match="--dyn-max-media-items"):
        await load(*["data:;base64,AAAA"] * 4)
