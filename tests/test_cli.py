import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import rayloom
from rayloom.api import demo, poses
from rayloom.cli.main import run
from rayloom.synthetic.scenes import SCENES, photograph


@pytest.fixture
def av():
    return pytest.importorskip("av")


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        assert run([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def test_train_with_a_hold_out_then_eval_on_exactly_those_views(cli, still_life, tmp_path):
    cameras, output = still_life.source / "transforms_train.json", tmp_path / "new" / "scène 1.rayloom"
    trained = cli(
        "train", "--hold-out", 8, cameras, "--steps", 300, "-o", output, "--downscale", 2, "--set", "width=32"
    )
    assert trained["steps"] == 300 and 0 < trained["seconds"] < trained["total_seconds"]
    scores = cli("eval", output, cameras, "--downscale", 2)
    assert scores["views"] == 6 and scores["psnr"] > 22 and 0.8 < scores["ssim"] < 1
    facts = cli("info", output)
    assert (facts["trained_images"], facts["settings"]["width"]) == (42, 32)


def test_rendered_files_are_the_pictures_that_eval_scores(cli, model, still_life, tmp_path):
    cameras = still_life.source / "transforms_test.json"
    result = cli("render", model, "--cameras", cameras, "-o", tmp_path, "--channels", "rgb,depth,normal")
    assert result["frames"] == 4 and result["ms_per_frame"] > 0
    scores = []
    for index, view in enumerate(still_life.held_out):
        rgba, picture = view.read() / 255, np.asarray(Image.open(tmp_path / f"{index:05d}.png")) / 255
        truth = np.rint(255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])) / 255
        scores.append(-10 * np.log10(np.mean((picture - truth) ** 2)))
    assert cli("eval", model, still_life.source)["psnr"] == pytest.approx(np.mean(scores), abs=0.01)
    depth = np.load(tmp_path / "00003_depth.npy")
    assert depth.dtype == np.float32 and np.isnan(depth[0, 0]) and 3 < np.nanmedian(depth) < 5
    assert Image.open(tmp_path / "00003_normal.png").size == (96, 96)


@pytest.mark.parametrize(("background", "corner"), [("#336699", (51, 102, 153)), ("transparent", (0, 0, 0, 0))])
def test_backgrounds(cli, model, tmp_path, background, corner):
    cli("render", model, "--orbit", "--frames", 1, "-o", tmp_path, "--background", background, "--downscale", 2)
    picture = Image.open(tmp_path / "00000.png")
    assert picture.size == (48, 48) and picture.getpixel((0, 0)) == corner


def test_an_orbit_becomes_a_video(cli, av, model, tmp_path):
    assert cli("render", model, "--orbit", "--frames", 12, "-o", tmp_path / "a.mp4")["frames"] == 12
    with av.open(str(tmp_path / "a.mp4")) as video:
        frames = [frame.to_ndarray(format="rgb24").astype(float) for frame in video.decode(video=0)]
    assert len(frames) == 12 and np.abs(frames[0] - frames[3]).mean() > 3


def test_a_fly_through_and_another_programs_path(cli, av, model, still_life, tmp_path):
    assert cli("render", model, "--fly", "--frames", 5, "-o", tmp_path / "fly", "--downscale", 2)["frames"] == 5
    (tmp_path / "dataparser_transforms.json").write_text(json.dumps({"transform": np.eye(4)[:3].tolist(), "scale": 1}))
    matrices = [(camera.pose * (1, -1, -1, 1)).ravel().tolist() for camera in still_life.cameras[:6]]
    path = {"render_width": 32, "render_height": 32, "seconds": 0.5}
    path["camera_path"] = [{"camera_to_world": pose, "fov": 36} for pose in matrices]
    (tmp_path / "path.json").write_text(json.dumps(path))
    assert cli("render", model, "--cameras", tmp_path / "path.json", "-o", tmp_path / "a.mp4")["frames"] == 6
    with av.open(str(tmp_path / "a.mp4")) as video:
        assert video.streams.video[0].average_rate == 12
        assert next(video.decode(video=0)).to_ndarray(format="rgb24").std() > 30


def test_info_says_what_was_read_and_what_it_will_take(cli, landscape, still_life):
    facts = cli("info", landscape.source)
    assert (facts["space"]["kind"], facts["lenses"], facts["colour_spaces"]) == ("surround", ["perspective"], ["sRGB"])
    assert facts["memory"]["downscale"] == 1 and 1 <= facts["memory"]["training_gigabytes"] < 3
    assert cli("info", still_life.source)["space"]["kind"] == "object"
    unposed = cli("info", landscape.source / "train")
    assert (unposed["format"], unposed["images"]) == ("photographs", 64) and "no poses" in unposed["notes"][0]


@pytest.mark.slow
def test_a_video_becomes_a_scene_in_one_command(cli, av, tmp_path, monkeypatch):
    cameras = [SCENES["landscape"].camera(2.5 * index, 15, 256) for index in range(24)]
    with av.open(str(tmp_path / "walk.mp4"), "w") as video:
        stream = video.add_stream("libx264", 10, width=256, height=256, options={"crf": "12"})
        for camera in cameras:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(photograph("landscape", camera)[0], format="rgba")))
        video.mux(stream.encode())
    train = ("train", tmp_path / "walk.mp4", "-o", tmp_path / "a", "--hold-out", 8, "--downscale", 2, "--force")
    cli(*train, "--steps", 1000)
    monkeypatch.setattr(poses, "recover_poses", None)  # they are kept
    assert cli("eval", tmp_path / "a", tmp_path / "walk.mp4", "--downscale", 2)["psnr"] > 25
    assert cli(*train, "--steps", 1)["steps"] == 1 and cli("info", tmp_path / "walk.mp4")["format"] == "transforms"


def test_info(cli, still_life, capsys):
    assert cli("info", still_life.source)["images"] == 52
    machine = cli("info")
    assert "cpu" in machine["devices"] and "ngp" in machine["methods"] and "torch" in machine["versions"]
    assert run(["info", str(still_life.source)]) == 0 and "held_out: 4" in capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_leaves_models_pictures_a_video_and_a_page(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_SIZE", 48)
    assert cli("demo", "-o", tmp_path, "--seconds", 0.5)["steps"] > 0
    assert (
        cli("info", tmp_path / "baked.rayloom")["method"] == "snerg" and (tmp_path / "scene.html").stat().st_size > 1e4
    )
    made = {"capture", "scene.rayloom", "baked.rayloom", "pictures", "orbit.mp4", "scene.html"}
    assert {path.name for path in tmp_path.iterdir()} == made
    assert rayloom.load(tmp_path / "scene.rayloom").history.cameras[0].width == 48


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train nowhere -o new", "nowhere: does not exist"),
        ("train broken -o new", "00007.png"),
        ("train capture -o model", "model: already exists"),
        ("train capture -o capture --force", "is a folder"),
        ("train capture -o model/below --steps 1", "cannot be written"),
        ("train capture", "--output"),
        ("train capture -o new --secs 3", "--secs"),
        ("train capture -o new --seconds soon", "soon"),
        ("train capture -o new --seconds nan", "nan seconds"),
        ("train capture -o new --seconds 1 --steps 1", "one of"),
        ("train capture -o new --steps 0", "0 steps"),
        ("train capture -o new --seed -1", "seed"),
        ("train capture -o new --downscale 0", "--downscale"),
        ("train capture -o new --downscale nan", "nan"),
        ("train capture -o new --hold-out 1", "2 or more"),
        ("train capture -o new --method magic", "choose from ngp"),
        ("train capture -o new --device tpu", "tpu"),
        ("train capture -o new --set colour", "NAME=VALUE"),
        ("train capture -o new --set colour=red", "no setting 'colour'"),
        ("train capture -o new --set grid=100", "multiple of 16"),
        ("train capture -o model --resume --force", "--force"),
        ("train capture -o text --resume", "not a Rayloom file"),
        ("eval nowhere capture", "does not exist"),
        ("eval capture model", "is not a file"),
        ("eval text capture", "not a Rayloom file"),
        ("eval model capture/transforms_train.json", "trained on all"),
        ("render model -o new", "one of"),
        ("render model --orbit --cameras capture -o new", "one of"),
        ("render model --orbit --fly -o new", "one of"),
        ("render model --fly --frames 0 -o new", "0 frames"),
        ("poses nowhere -o new", "does not exist"),
        ("poses capture/train -o model", "already exists"),
        ("train capture/train -o model", "model: already exists"),
        ("eval model capture/train", "has no poses"),
        ("render model --orbit -o capture", "already exists"),
        ("render model --cameras text -o new", "text"),
        ("render model --orbit --frames 0 -o new", "0 frames"),
        ("render model --orbit -o new --channels rgb,heat", "heat"),
        ("render model --orbit -o new --background blurple", "blurple"),
        ("render model --orbit -o new.mp4 --background transparent", "transparent"),
        ("render model --orbit -o new --downscale nan", "nan"),
        ("info two\nlines", "two\\nlines"),
        ("demo -o capture", "already exists"),
        ("paint", "paint"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_nothing(
    arguments, words, still_life, model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(still_life.source, "capture"), shutil.copytree(still_life.source, "broken")
    shutil.copy(model, "model")
    (tmp_path / "text").write_text("Dear diary")
    os.truncate("broken/train/00007.png", 500)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert run(arguments.split(" ")) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and words in err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | environment).stdout


_RUN_AND_LIST = "import sys; from rayloom.cli.main import run; assert run(sys.argv[1:]) == 0; print(*sys.modules)"


def test_help_imports_nothing_heavy():
    assert not {"torch", "numpy", "numba", "rich"} & set(python(_RUN_AND_LIST, "train", "--help").split())


@pytest.mark.slow
def test_training_compiles_with_an_empty_path_and_then_starts_from_the_cache(still_life, tmp_path, device):
    arguments = ("train", still_life.source, "-o", tmp_path / "a", "--steps", 40, "--force", "--device", device)
    cold, warm = (python(_RUN_AND_LIST, *arguments, PATH="", RAYLOOM_CACHE=str(tmp_path)).split() for _ in range(2))
    assert "numba" in cold and not {"numba", "triton", "av"} & set(warm)


def test_every_public_name_resolves():
    assert all(getattr(rayloom, name).__name__ == name for name in rayloom.__all__)


def test_running_out_of_memory_gives_one_line(monkeypatch, capsys):
    monkeypatch.setattr(rayloom, "info", lambda path: torch.empty(2**60, dtype=torch.uint8))
    assert run(["info"]) == 2 and "not enough memory" in capsys.readouterr().err
