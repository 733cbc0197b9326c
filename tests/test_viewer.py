import http.client
import importlib
import io
import json
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from browser import browser  # noqa: F401
from PIL import Image

import rayloom
from rayloom.cli.main import run
from rayloom.geometry.space import Space
from rayloom.geometry.stage import Stage, Viewpoint
from rayloom.viewer.feed import Feed
from rayloom.viewer.markers import MOST_MARKERS, Markers
from rayloom.viewer.route import Route
from rayloom.viewer.shots import Look, Photographer, Shot

viser = pytest.importorskip("viser")
Client = importlib.import_module("viewer_client").Client

SIZE = (96, 64)
TILT = viser.transforms.SO3.from_rpy_radians(1.0, -0.6, 2.0).as_matrix()


@pytest.fixture
def viewer(trained, tmp_path):
    with rayloom.view(trained, port=0, block=False, title="../<b>*still*</b>", videos=tmp_path / "videos") as served:
        yield served


@pytest.fixture
def client(viewer):
    with Client(viewer.url, SIZE) as connected:
        connected.sharp_frame()
        yield connected


@pytest.fixture
def stage(trained):
    return Stage(trained.space, trained.history.cameras)


def first_shot(stage, size=SIZE, **look):
    return Shot(stage.viewpoint(stage.best_camera()), *size, Look(**look))


def picture(scene, stage, shot, strip_rays=1e9):
    return np.concatenate(list(Photographer(scene, stage).strips(shot, strip_rays)))


def alike(one, other):
    """In brightness, since JPEG and H.264 blur the colours."""
    return np.abs((one.astype(int) - other) @ (0.3, 0.59, 0.11)).mean() < 3


def until_shown(client, expected):
    client.wait_for(lambda: client.frames[-1].shape == expected.shape and alike(client.frames[-1], expected))


def ring(count, scale=1.0, centre=(0, 0, 0), rotation=TILT):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    eyes = np.column_stack([3 * np.cos(angles), 3 * np.sin(angles), np.ones(count)]) @ rotation.T * scale + centre
    return [rayloom.Camera.looking_at(eye, centre, up=rotation[:, 2], width=80, height=60, focal=90) for eye in eyes]


def add_two_key_frames(client):
    client.set("Add key frame")
    client.wait_for(lambda: client.control("Key frame")["value"] == "1 of 1")
    client.orbit(1.0)
    client.set("Add key frame")
    client.wait_for(lambda: client.control("Key frame")["value"] == "2 of 2")


def notices(client):
    return [message["props"]["title"] for message in client.messages if message["type"] == "NotificationShowMessage"]


@pytest.mark.parametrize(("scale", "centre"), [(1, (0, 0, 0)), (5, (4e6, -7e6, 300)), (1e-7, (0, 0, 0))])
def test_the_stage_is_level_and_of_unit_size_in_any_world(scale, centre):
    cameras = ring(12, scale, centre)
    stage = Stage(Space(centre, scale), cameras)
    viewpoint = stage.viewpoint(5)
    assert stage.places[:, 2] == pytest.approx(1, abs=1e-6) and viewpoint.pivot == pytest.approx((0, 0, 0), abs=1e-6)
    camera = stage.camera(viewpoint, 80, 60)
    assert camera.fy == pytest.approx(90) and np.allclose(camera.pose[:3, :3], cameras[5].pose[:3, :3], atol=1e-6)
    assert np.abs(camera.position - cameras[5].position).max() < 1e-6 * scale
    box = stage.box((0, 0, 1), (1, 2, 3), np.eye(3))
    assert np.allclose((box.centre - centre) / scale, TILT[:, 2]) and np.allclose(box.axes[:, 2], TILT[:, 2])


@pytest.mark.parametrize("count", [0, 1])
def test_a_scene_with_hardly_a_camera_still_has_a_start(count):
    stage = Stage(Space(), ring(count))
    camera = stage.camera(stage.viewpoint(stage.best_camera()), 8, 8)
    assert camera.forward @ -camera.position == pytest.approx(np.linalg.norm(camera.position))


def test_thousands_of_cameras_become_a_few_hundred_markers_that_can_be_hit():
    markers = Markers(stage := Stage(Space(), ring(5000)))
    assert len(markers.lines) == 8 * MOST_MARKERS
    assert markers.hit_by(stage.places[2500] + (0, 0, 4), (0, 0, -1)) == pytest.approx(2500, abs=10)
    assert markers.hit_by((0, 0, 4), (0, 0, -1)) is None


def test_a_route_passes_smoothly_through_its_key_frames_and_round_their_subject():
    keys = [Viewpoint((3 * np.cos(a), 3 * np.sin(a), 1), (0, 0, 0), 0.7) for a in (2.5, 4.0, 4.0, 5.0, 0.5)]
    route = Route(keys)
    eyes = np.array([route.at(share).eye for share in np.linspace(0, 1, 2000)])
    assert np.allclose(eyes[[0, -1]], [keys[0].eye, keys[-1].eye])
    assert max(np.linalg.norm(eyes - key.eye, axis=1).min() for key in keys) < 0.01
    assert np.allclose(np.hypot(eyes[:, 0], eyes[:, 1]), 3) and np.abs(np.diff(eyes, axis=0)).max() < 0.01


@pytest.mark.parametrize("channel", ["rgb", "normal"])
def test_strips_join_into_the_whole_picture(trained, stage, channel):
    shot = first_shot(stage, channel=channel)
    whole = picture(trained, stage, shot)
    assert whole.std() > 10 and np.abs(whole.astype(int) - picture(trained, stage, shot, 900)).mean() < 0.1


class Pretence:
    """A photographer with a clock of its own."""

    def __init__(self, seconds_a_ray):
        self.seconds_a_ray, self.now = seconds_a_ray, 0.0

    def perf_counter(self):
        return self.now

    def strips(self, shot, rays):
        rows = round(rays / shot.width)
        for top in range(0, shot.height, rows):
            strip = np.zeros((min(rows, shot.height - top), shot.width), np.uint8)
            self.now += strip.size * self.seconds_a_ray
            yield strip


@pytest.mark.parametrize("seconds_a_ray", [1e-8, 1e-6, 3e-6])
def test_drafts_fit_the_frame_rate_and_refining_never_blocks_for_long(monkeypatch, seconds_a_ray):
    pretence, shapes = Pretence(seconds_a_ray), []
    monkeypatch.setattr("rayloom.viewer.feed.time", pretence)
    feed = Feed(pretence, lambda frame, draft: shapes.append(frame.shape))
    for _ in range(4):
        feed.draft(Shot(None, 1600, 900))
    assert shapes[-1] == (900, 1600) or 1 / 35 < np.prod(shapes[-1]) * seconds_a_ray < 1 / 15
    times = [pretence.now]
    while feed.refine(0, training=False):
        times.append(pretence.now)
    assert shapes[-1] == (900, 1600) and np.diff(times).max() < 0.06


def test_a_resting_page_costs_no_rendering(client, trained, monkeypatch):
    client.receive(0.5)
    calls = []
    monkeypatch.setattr(trained, "render", lambda *arguments, **options: calls.append(arguments))
    client.receive(0.3)
    assert calls == [] and client.control("Resolution")["value"] == "96 × 64"


def test_two_pages_have_their_own_views_and_outlive_each_other(viewer, client, trained, stage):
    with Client(viewer.url, (50, 70)) as other:
        other.sharp_frame()
        other.set("Show", "Normals")
        until_shown(other, picture(trained, stage, first_shot(stage, (50, 70), channel="normal")))
        other.orbit(0.5)
    client.wait_for(lambda: viewer.pages == 1)
    assert alike(client.frames[-1], picture(trained, stage, first_shot(stage)))
    client.set("Go to camera", 7)
    until_shown(client, picture(trained, stage, Shot(stage.viewpoint(7), *SIZE)))


def test_depth_and_the_crop_box(viewer, client, trained, stage):
    client.set("Show", "Depth")
    client.wait_for(lambda: client.frames[-1][0, 0].max() < 10 and client.frames[-1].max() > 150)
    assert np.ptp(client.frames[-1], axis=2).max() < 3 and viewer.crop is None
    client.set("Show", "Colour")
    client.set("Length %", 20)
    client.set("Crop")
    client.wait_for(lambda: viewer.crop)
    assert viewer.crop.size == pytest.approx(trained.space.radius * np.array([0.4, 2, 2]))
    cropped = picture(trained, stage, first_shot(stage, crop=viewer.crop))
    until_shown(client, cropped)
    assert not alike(cropped, picture(trained, stage, first_shot(stage)))


def test_voxels_are_drawn_as_cubes_around_the_scene(client, trained, stage):
    client.set("Show", "Voxels")
    until_shown(client, cubes := picture(trained, stage, first_shot(stage, channel="voxels")))
    covered, shown = cubes.min(2) < 250, picture(trained, stage, first_shot(stage)).min(2) < 230
    assert covered[shown].all() and covered.sum() < 2 * shown.sum() and (cubes[covered, 2] > cubes[covered, 0]).all()


def test_a_piece_is_copied_with_the_handle_saved_and_undone(viewer, client, trained, stage, tmp_path):
    client.set("Copy the box")
    client.wait_for(lambda: "Switch on the crop box" in client.control("State")["value"])
    client.set("Length %", 40)
    client.set("Crop")
    client.wait_for(lambda: viewer.crop)
    box = viewer.crop
    client.set("Copy the box")
    client.wait_for(lambda: client.control("State")["value"] == "Drag the handle")
    client.set("Scale %", 50)
    client.send("TransformControlsUpdateMessage", name="/carried", wxyz=[0.0, 0.0, 0.0, 1.0], position=[0.0, 0.0, 0.7])
    shift = stage.to_capture((0, 0, 0.7)) - box.centre
    turn = stage.axes.T @ np.diag([-1.0, -1, 1]) @ stage.axes
    expected = picture(
        rayloom.Edit(trained).copy(box, shift=shift, turn=turn, scale=0.5).scene(), stage, first_shot(stage)
    )
    original = picture(trained, stage, first_shot(stage))
    until_shown(client, expected)
    client.set("Save the scene")
    client.wait_for(lambda: client.control("State")["value"].startswith("Wrote"))
    saved = rayloom.load(tmp_path / "videos" / "b-still-b-edited-1.rayloom", device="cpu")
    assert np.abs(picture(saved, stage, first_shot(stage)) - expected.astype(int)).mean() < 0.1
    assert np.abs(original - expected.astype(int)).mean() > 2
    client.set("Undo")
    until_shown(client, original)


def test_clicking_a_camera_goes_there(client, stage):
    client.set("Cameras")
    client.wait_for(lambda: any(message["type"] == "ScenePointerEnableMessage" for message in client.messages))
    forward = -stage.places[9] / np.linalg.norm(stage.places[9])
    ray = {"ray_origin": (stage.places[9] - forward).tolist(), "ray_direction": forward.tolist()}
    client.send("ScenePointerMessage", event_type="click", screen_pos=[[0.5, 0.5]], modifier=None, **ray)
    client.wait_for(lambda: client.control("Go to camera")["value"] == 9 and np.allclose(client.eye, stage.places[9]))


def test_a_failing_frame_is_reported_once_and_the_next_one_works(client, trained, monkeypatch, caplog):
    with monkeypatch.context() as broken:
        broken.setattr(trained, "render", lambda *_, **__: 1 / 0)
        for _ in range(3):
            client.orbit(0.1)
            client.receive(0.05)
        client.wait_for(lambda: notices(client) == ["A frame failed"])
    client.size = (0, 0)
    client.orbit(0.1)
    client.size = SIZE
    client.orbit(0.1)
    assert client.sharp_frame().std() > 10 and caplog.text.count("ZeroDivisionError") == 1


def test_key_frames_become_a_video_that_replaces_nothing(viewer, client, trained, stage, tmp_path):
    av = pytest.importorskip("av")
    (folder := tmp_path / "videos").mkdir()
    (folder / "b-still-b-1.mp4").write_text("mine")
    (folder / "b-still-b-2.mp4").symlink_to(tmp_path / "elsewhere.mp4")
    add_two_key_frames(client)
    client.set("Seconds", 0.2)
    client.set("Write MP4")
    client.wait_for(lambda: any(message["type"] == "FileTransferPart" for message in client.messages))
    with av.open(folder / "b-still-b-3.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
    assert len(frames) == 6 and alike(frames[0], picture(trained, stage, first_shot(stage, (96, 96))))
    assert not alike(frames[0], frames[-1])
    assert (folder / "b-still-b-1.mp4").read_text() == "mine" and list(tmp_path.iterdir()) == [folder]


def test_key_frames_are_previewed_and_removed_and_outlive_their_page(viewer, client):
    with Client(viewer.url, SIZE) as other:
        other.sharp_frame()
        add_two_key_frames(other)
    client.set("Seconds", 0.2)
    client.set("Preview or stop")
    client.wait_for(lambda: np.allclose(client.eye, other.eye))
    client.set("Remove key frame")
    client.wait_for(
        lambda: client.control("Key frame")["value"] == "1 of 1" and client.control("Write MP4")["disabled"]
    )


@pytest.mark.parametrize("closing", [False, True])
def test_an_unfinished_video_leaves_no_file(viewer, client, tmp_path, closing):
    pytest.importorskip("av")
    add_two_key_frames(client)
    client.set("Seconds", 600)
    client.set("Write MP4")
    client.wait_for(lambda: list(tmp_path.glob("videos/*.mp4")))
    client.orbit(0.3)
    assert client.sharp_frame().std() > 10
    if closing:
        viewer.close()
    else:
        client.set("Cancel the video")
        client.wait_for(lambda: not list(tmp_path.glob("videos/*.mp4")))
    assert list((tmp_path / "videos").iterdir()) == []


def test_a_folder_that_cannot_take_the_video_is_reported(client, tmp_path, caplog):
    (tmp_path / "videos").write_text("a file")
    add_two_key_frames(client)
    client.set("Write MP4")
    client.wait_for(lambda: notices(client) == ["The video failed"])
    assert "choose another with --videos" in caplog.text


def test_only_its_own_page_is_let_in(viewer, client, monkeypatch):
    from websockets.exceptions import InvalidStatus

    def get(path, **headers):
        connection = http.client.HTTPConnection(viewer.url.removeprefix("http://"))
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as response:
            return response.status

    assert viewer.url.startswith("http://127.0.0.1:")
    assert (get("/", Host="localhost:9"), get("/", Host="other.example"), get("/?websocket=x")) == (200, 403, 303)
    for origin in ("http://other.example", "http://127.0.0.1:9", "null"):
        with pytest.raises(InvalidStatus, match="403"):
            Client(viewer.url, SIZE, origin=origin)
    tunnels = []
    monkeypatch.setattr("viser._viser.ViserTunnel", lambda *arguments: tunnels.append(arguments))
    client.send("ShareUrlRequest")
    client.orbit(0.2)
    assert client.sharp_frame().any() and tunnels == []


def test_a_taken_port_is_an_error_if_named_and_otherwise_skipped(model, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert run(["view", str(model), "--port", str(port)]) == 2
        assert capsys.readouterr().err == f"rayloom: port {port} is in use; choose another with --port\n"
        monkeypatch.setattr("rayloom.viewer.guard.USUAL_PORTS", [port, 0])
        with rayloom.Viewer() as first:
            free = int(first.url.rpartition(":")[2])
    with rayloom.Viewer(port=free) as second:
        assert free != port and second.url == first.url
    with pytest.raises(rayloom.RayloomError, match="no port 70000"):
        rayloom.Viewer(port=70000)


def test_watching_renders_on_the_training_thread_and_changes_nothing(still_life, monkeypatch):
    options, threads, render = {"steps": 150, "device": "cpu", "downscale": 2}, [], rayloom.Scene.render

    def noting(scene, *arguments, **settings):
        threads.append((scene.history.finished, threading.current_thread() is threading.main_thread()))
        return render(scene, *arguments, **settings)

    def watch(scene):
        viewer.watch(scene)
        client.receive(0.01)
        client.orbit(0.1)

    monkeypatch.setattr(rayloom.Scene, "render", noting)
    with rayloom.Viewer(port=0) as viewer, Client(viewer.url, SIZE) as client:
        watched = rayloom.train(still_life, watch=watch, **options)
        client.wait_for(lambda: (True, False) in threads)
        with pytest.raises(rayloom.RayloomError, match="another scene"):
            viewer.show(alone := rayloom.train(still_life, **options))
    assert set(threads) == {(False, True), (True, False)}
    assert all(torch.equal(tensor, alone.tensors()[name]) for name, tensor in watched.tensors().items())


def test_time_spent_watching_is_not_in_the_budget(still_life, monkeypatch):
    clock = Pretence(0)
    monkeypatch.setattr("rayloom.training.loop.time", clock)

    def watch(_):
        clock.now += 100

    assert rayloom.train(still_life, steps=40, downscale=4, watch=watch).history.seconds == 0 < clock.now


def test_train_with_a_viewer_prints_only_its_json_and_ends_when_nobody_looks(still_life, tmp_path, capfd):
    options = ["--steps", "20", "--downscale", "4", "--view", "--port", "0", "--json"]
    assert run(["train", str(still_life.source), "-o", str(tmp_path / "a.rayloom"), *options]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["steps"] == 20 and "the viewer is at http://127.0.0.1:" in printed.err


def test_training_does_not_import_viser():
    code = "import sys, rayloom.cli.main, rayloom.api.train; sys.exit('viser' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_command_in_a_browser(browser, model, trained, stage, tmp_path):  # noqa: F811
    (named := tmp_path / "<i>*still*.rayloom").symlink_to(model)
    command = [sys.executable, "-m", "rayloom", "view", named, "--port", "0", "--device", "cpu"]
    size, requests = (640, 360), []

    def shows(expected):
        """Left of the controls, and below any notice."""
        for _ in range(100):
            if alike(np.asarray(Image.open(io.BytesIO(page.screenshot())))[170:, :300, :3], expected[170:, :300]):
                return True
        return False

    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process,
        browser.new_context(viewport={"width": size[0], "height": size[1]}) as context,
    ):
        try:
            url = next(line for line in process.stderr if "the viewer is at" in line).split()[-1]
            context.on("request", lambda request: requests.append(request.url))
            page = context.new_page()
            page.on("websocket", lambda connection: requests.append("http" + connection.url[2:]))
            page.goto(url)
            page.get_by_text("<i>*still*", exact=True).wait_for()
            start = picture(trained, stage, first_shot(stage, size))
            assert start[170:, :300].std() > 20 and shows(start)
            page.get_by_role("combobox", name="Show").click()
            page.get_by_role("option", name="Normals").click()
            assert shows(picture(trained, stage, first_shot(stage, size, channel="normal")))
            page.mouse.move(100, 300)
            page.mouse.down()
            page.mouse.move(200, 300, steps=10)
            page.mouse.up()
            page.wait_for_function("[...document.querySelectorAll('input')].some(i => i.value.endsWith('a second'))")
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == ("", "") and process.returncode == 0
        finally:
            process.kill()
    assert requests and [each for each in requests if not each.startswith((url, f"blob:{url}", "data:"))] == []
