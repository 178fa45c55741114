"""Nothing is sent to a server whose certificate is not trusted, on any connection that a video makes."""

import base64
import http.server
import re
import shutil
import socketserver
from contextlib import ExitStack, closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.support import shapes, videos
from tests.support.rtsp import Camera, media_server
from tests.support.services import PASSWORD
from tests.support.tls import Front, certificate, running
from trtbuild import InputError
from trtbuild.runtime.video import tls
from trtbuild.runtime.video.addresses import Address
from trtbuild.runtime.video.sources import VideoSource

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
FRAMES, REFUSAL, LOGIN = 60, "certificate.*SSL_CERT_FILE", f"viewer:{PASSWORD}"
PLAYLISTS = ("ts/a.m3u8", "fmp4/a.m3u8", "ranges/a.m3u8", "encrypted/a.m3u8", "master.m3u8")


class Files(http.server.BaseHTTPRequestHandler):
    """It takes ranges, asks for a password under `/private`, and redirects `/go?URL`."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        file = self.server.folder / path.removeprefix("/private")[1:]
        login = f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        if path == "/go":
            self.answer(302, {"Location": query})
        elif path.startswith("/private") and self.headers["Authorization"] != login:
            self.answer(401, {"WWW-Authenticate": 'Basic realm="camera"'})
        elif not file.is_file():
            self.answer(404, {})
        elif asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            size = len(content := file.read_bytes())
            first, last = int(asked[1]), int(asked[2] or size - 1)
            self.answer(206, {"Content-Range": f"bytes {first}-{last}/{size}"}, content[first : last + 1])
        else:
            self.answer(200, {}, file.read_bytes())

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body), "Connection": "close"}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """It would print each request."""


def write_playlist(folder, **options):
    folder.mkdir()
    options = {"hls_time": "0.8", "hls_playlist_type": "vod"} | options
    return videos.write(folder / "a.m3u8", videos.moving(FRAMES), options=options, key_every=20)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    videos.write(folder / "a.mp4", videos.moving(FRAMES))
    with (folder / "a.mp4").open("r+b") as file:  # so far from the index, at the end, that reading must seek
        before, mark, after = file.read().rpartition(b"moov")
        file.seek(len(before) - 4)
        file.write((1 << 22).to_bytes(4) + b"free".ljust((1 << 22) - 4, b"\0") + before[-4:] + mark + after)
    write_playlist(folder / "ts")
    write_playlist(folder / "fmp4", hls_segment_type="fmp4")
    write_playlist(folder / "ranges", hls_flags="single_file")
    (folder / "key").write_bytes(bytes(range(16)))
    (folder / "key.txt").write_text(f"../key\n{folder / 'key'}\n")
    write_playlist(folder / "encrypted", hls_key_info_file=str(folder / "key.txt"))
    (folder / "master.m3u8").write_text("#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1000\nts/a.m3u8\n")
    (folder / "list.ffconcat").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with running(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files)) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        yield server


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    good, elsewhere = (
        certificate(folder, "good"),
        certificate(folder, "elsewhere", "DNS:a.example,IP:192.0.2.1"),
    )
    (trusted := folder / "trusted.pem").write_text(good.read_text() + elsewhere.read_text())
    return SimpleNamespace(
        good=good, elsewhere=elsewhere, unknown=certificate(folder, "unknown"), trusted=trusted
    )


@pytest.fixture
def front(known, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(known.trusted))
    with ExitStack() as stack:
        yield lambda port, *shown: stack.enter_context(running(Front(port, *shown)))


@pytest.fixture(scope="module")
def cameras(tmp_path_factory):
    """The plain port behind each scheme, with a camera at `/live/a`."""
    with media_server(tmp_path_factory.mktemp("cameras"), "rtsp") as rtsp, ExitStack() as stack:
        rtmp = stack.enter_context(media_server(tmp_path_factory.mktemp("cameras"), "rtmp"))
        for url in (f"{rtsp}/live/a", live_url("rtmp", "127.0.0.1", urlsplit(rtmp).port)):
            (camera := Camera(url, (0,))).start()
            stack.callback(camera.stop)
        yield {"rtsps": urlsplit(rtsp).port, "rtmps": urlsplit(rtmp).port}


def live_url(scheme, host, port):
    if scheme.startswith("rtmp"):
        return f"{scheme}://{host}:{port}/live/a?user=viewer&pass={PASSWORD}"
    return f"{scheme}://{LOGIN}@{host}:{port}/live/a"


def frames_of(url, reconnect=0):
    return VideoSource(Address.of(url), reconnect).frames()


def count(url):
    return len(list(frames_of(url)))


def assert_refused(url, server, *trusted, match=REFUSAL):
    with pytest.raises(InputError, match=match) as raised:
        count(url)
    assert server.told == set(trusted)
    assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize("path", ["a.mp4", "ts/a.m3u8"])
def test_a_trusted_server_gives_every_frame(site, front, known, path):
    server = front(site.server_port, known.good)
    assert count(f"https://{LOGIN}@localhost:{server.port}/private/{path}") == FRAMES


def test_the_systems_certificates_are_trusted(site, front, known, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    url = f"https://127.0.0.1:{(server := front(site.server_port, known.good)).port}"
    assert_refused(f"{url}/a.mp4", server)
    monkeypatch.setattr(tls, "_SYSTEM_FILES", (known.trusted.with_name("absent"), str(known.trusted)))
    assert count(f"{url}/a.mp4") == count(f"{url}/ts/a.m3u8") == FRAMES


def test_a_missing_file_of_certificates_trusts_nobody(site, front, known, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent"))
    server = front(site.server_port, known.good)
    assert_refused(f"https://127.0.0.1:{server.port}/a.mp4", server)
    assert_refused(f"{site.url}/ts/a.m3u8", server, match="SSL_CERT_FILE names .*absent")


@pytest.mark.parametrize("bad", ["unknown", "elsewhere"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("scheme", ["https", "rtsps", "rtmps"])
def test_a_wrong_certificate_is_refused_before_anything_is_sent(site, front, known, scheme, host, bad):
    server = front(site.server_port, getattr(known, bad))
    assert_refused(live_url(scheme, host, server.port), server)


@pytest.mark.parametrize("path", ["a.mp4", "ts/a.m3u8"])
def test_a_redirect_to_https_is_checked(site, front, known, path):
    good, bad = front(site.server_port, known.good), front(site.server_port, known.unknown)
    assert count(f"{site.url}/go?https://127.0.0.1:{good.port}/{path}") == FRAMES
    assert_refused(f"{site.url}/go?https://127.0.0.1:{bad.port}/{path}", bad)


@pytest.mark.parametrize("path", ["a.mp4", *PLAYLISTS])
def test_every_later_connection_is_checked(site, front, known, path, capfd):
    """After a request for the password, for a seek, and for each playlist, key and segment."""
    honest = front(site.server_port, known.good)
    assert count(f"https://{LOGIN}@127.0.0.1:{honest.port}/private/{path}") == FRAMES
    assert len(honest.shown) > 2
    for turn in range(1, len(honest.shown)):
        server = front(site.server_port, *[known.good] * turn, known.unknown)
        url = f"https://{LOGIN}@127.0.0.1:{server.port}/private/{path}"
        assert_refused(url, server, known.good, match=REFUSAL if path in PLAYLISTS else None)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("bad", ["unknown", "elsewhere"])
def test_a_plain_playlist_cannot_lead_to_an_unchecked_segment_or_a_file(site, front, known, bad):
    server, listed = front(site.server_port, getattr(known, bad)), (site.folder / "ts/a.m3u8").read_text()
    playlist = site.folder / "other.m3u8"
    playlist.write_text(re.sub(r"(?m)^a", f"https://{LOGIN}@127.0.0.1:{server.port}/ts/a", listed))
    assert_refused(f"{site.url}/other.m3u8", server)
    assert_refused(playlist, server, match="not a video")
    playlist.write_text(re.sub(r"(?m)^a", f"file://{site.folder}/ts/a", listed))
    assert_refused(f"{site.url}/other.m3u8", server, match="cannot be fetched")


def test_other_formats_that_would_open_urls_are_refused(site, front, known):
    server = front(site.server_port, known.unknown)
    assert_refused(f"https://{LOGIN}@127.0.0.1:{server.port}/%d.jpg", server)
    server = front(site.server_port, known.good)
    assert_refused(f"https://127.0.0.1:{server.port}/list.ffconcat", server, known.good, match="Cannot open")


def test_a_cameras_snapshot_still_gives_its_frame(site, front, known):
    (site.folder / "now.jpg").write_bytes(shapes.encode(shapes.scene(0)[0], "JPEG", quality=95))
    server = front(site.server_port, known.good)
    with closing(frames_of(f"https://127.0.0.1:{server.port}/now.jpg")) as frames:
        assert next(frames).image.shape == (200, 260, 3)


def test_a_missing_segment_is_reported_after_the_other_frames(site):
    (site.folder / "ts/gap.m3u8").write_text(
        (site.folder / "ts/a.m3u8").read_text().replace("a1.ts", "no.ts")
    )
    with pytest.raises(InputError, match=r"only (39|40) frames.*status 404"):
        count(f"{site.url}/ts/gap.m3u8")


def test_a_live_playlist_is_followed_and_checked_on_each_reload(site, front, known):
    listed = (site.folder / "ts/a.m3u8").read_text()
    (site.folder / "ts/live.m3u8").write_text(re.sub(r"#EXT-X-(ENDLIST|PLAYLIST-TYPE).*\n", "", listed))
    server = front(site.server_port, known.good)
    source = VideoSource(Address.of(f"https://127.0.0.1:{server.port}/ts/live.m3u8"))
    server.certificates = [known.good] * 6 + [known.unknown]
    given = []
    with pytest.raises(InputError, match=REFUSAL):
        given.extend(source.frames())
    assert given and source.is_live and server.told == {known.good}


@pytest.mark.parametrize("scheme", ["rtsps", "rtmps"])
def test_a_trusted_camera_plays_and_is_checked_again_on_reconnecting(cameras, front, known, scheme):
    server = front(cameras[scheme], known.good, known.unknown)
    with closing(frames_of(live_url(scheme, "127.0.0.1", server.port), 0.3)) as frames:
        assert next(frames).image.shape == (videos.HEIGHT, videos.WIDTH, 3)
        server.cut.set()
        with pytest.raises(InputError, match=REFUSAL):
            list(frames)
    assert server.told == {known.good}


def test_a_redirect_to_rtsps_is_checked(site, front, known):
    class Redirects(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                if line.startswith(b"CSeq"):
                    location = live_url("rtsps", "127.0.0.1", server.port).encode()
                    self.wfile.write(b"RTSP/1.0 302 Moved\r\n%sLocation: %s\r\n\r\n" % (line, location))

    server = front(site.server_port, known.unknown)
    with running(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Redirects)) as plain:
        assert_refused(f"rtsp://127.0.0.1:{plain.server_address[1]}/a", server)
    assert server.shown


def test_rtmps_takes_no_login_before_the_host(site, front, known):
    server = front(site.server_port, known.good)
    assert_refused(f"rtmps://{LOGIN}@127.0.0.1:{server.port}/live/a", server, match="certificate.*query")
