"""What real captures bring: faults, no poses, and many large photographs."""

import shutil
from collections.abc import Iterator
from dataclasses import replace

import torch
from bench import Bench, Row
from PIL import Image

import rayloom
from rayloom.captures.transforms_writer import write_transforms
from rayloom.scene import metrics
from rayloom.synthetic.faults import with_drifting_exposure, with_passer_by, with_shaken_poses
from rayloom.synthetic.scenes import SCENES, photograph

_FAULT_STEPS = 3000
_LARGE_SIZE, _TRACED_SIZE = (4000, 3000), (400, 300)


def faults(bench: Bench) -> Iterator[Row]:
    """What each remedy is worth"""

    def score(capture: rayloom.Capture, *switched_off: str) -> str:
        settings = dict.fromkeys(switched_off, 0)
        scene = rayloom.train(capture, steps=_FAULT_STEPS, settings=settings, device=bench.device)
        scores = [
            metrics.psnr(
                metrics.to_bytes(scene.render(view.camera).rgb).cpu(), metrics.over_white(torch.tensor(view.read()))
            )
            for view in capture.held_out
        ]
        return f"{sum(scores) / len(scores):.2f}"

    for path in bench.captures:
        clean = rayloom.load_capture(path).downscaled(bench.options.downscale).holding_out(8)
        cases = [
            ("None", clean, ["distortion"]),
            ("None", clean, ["damping"]),
            ("None", clean, ["exposure", "poses", "tolerance"]),
            ("Exposure drifts", with_drifting_exposure(clean, bench.scratch / "drift"), ["exposure"]),
            ("Poses are off by 0.2°", with_shaken_poses(clean, 0.2), ["poses"]),
            ("A passer-by", with_passer_by(clean, bench.scratch / "passer"), ["tolerance"]),
        ]
        by_default = score(clean)
        for fault, capture, remedies in cases:
            yield {
                "Capture": path.name,
                "Fault": fault,
                "Remedy": ", ".join(f"`{name}`" for name in remedies),
                "PSNR without": score(capture, *remedies),
                "PSNR with": by_default if capture is clean else score(capture),
            }


def poses(bench: Bench) -> Iterator[Row]:
    """Recovered poses against the given ones"""
    seconds = (bench.options.seconds or [30])[0]
    for path in bench.captures:
        views, photographs = rayloom.load_capture(path).views, bench.scratch / f"{path.name}-photographs"
        photographs.mkdir()
        for view in views:
            shutil.copy(view.image, photographs / view.name.replace("/", "-"))
        found = bench.command("poses", photographs, "-o", bench.scratch / "posed", "--force")
        row = {"Capture": path.name, "Placed": f"{found['images']} of {len(views)}", "Time": f"{found['wall']:.0f} s"}
        for name, capture in (("recovered", bench.scratch / "posed"), ("given", path)):
            bench.train(capture, "--seconds", seconds)
            row[f"PSNR in {seconds:g} s, {name}"] = f"{bench.command('eval', bench.model, capture)['psnr']:.2f}"
        yield row


def scale(bench: Bench) -> Iterator[Row]:
    """Many photographs of 12 megapixels"""
    folder, cameras = bench.scratch / "large", []
    folder.mkdir()
    for index, square in enumerate(SCENES["landscape"].cameras(300, _TRACED_SIZE[0])):
        camera = replace(square, height=_TRACED_SIZE[1], cy=_TRACED_SIZE[1] / 2)
        picture = Image.fromarray(photograph("landscape", camera)[0][..., :3]).resize(_LARGE_SIZE)
        picture.save(folder / f"{index}.jpg", quality=95)
        cameras.append(camera.resized(*_LARGE_SIZE))
    for count, downscale in ((30, 1), (30, 2), (300, 1)):
        chosen = range(0, 300, 300 // count)
        write_transforms(folder / "transforms.json", [cameras[at] for at in chosen], [f"{at}.jpg" for at in chosen])
        options = ("-o", bench.model, "--force", "--downscale", downscale)
        bench.command("train", folder, "--steps", 1, *options)  # compiles, and brings the files into memory
        run = bench.command("train", folder, "--steps", 3000, *options)
        width = rayloom.load(bench.model, device="cpu").history.cameras[0].width
        yield {
            "Photographs": str(count),
            "Trained at": f"{width}×{width * 3 // 4}",
            "Beyond the budget": f"{run['wall'] - run['seconds']:.1f} s",
            "A step": f"{1000 * run['seconds'] / run['steps']:.2f} ms",
            "Peak memory": f"{run['gigabytes']:.2f} GB",
        }
