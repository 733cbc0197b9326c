"""The XML that Agisoft Metashape's "Export Cameras" writes."""

import math
import reprlib
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.captures.calibration import Calibration, calibrated
from rayloom.captures.finding import ImageFinder, image_folders, list_files
from rayloom.captures.frames import Frame, Listing
from rayloom.errors import RayloomError

_HEAD_BYTES = 4096
_TERMS = ("f", "fx", "fy", "cx", "cy", "b1", "b2", "skew", "k1", "k2", "k3", "k4", "p1", "p2", "p3", "p4")


class _Builder(ElementTree.TreeBuilder):
    def doctype(self, *_: str) -> None:
        """Entities are declared in it, and a few of them can expand to gigabytes."""
        raise ValueError("it declares a document type")


def find_export(folder: Path) -> Path | None:
    """`cameras.xml`, or else the first XML file that begins as Metashape's do."""
    if (folder / "cameras.xml").exists():
        return folder / "cameras.xml"
    for file in list_files(folder, (".xml",)):
        with file.open("rb") as stream:
            if b"<chunk" in stream.read(_HEAD_BYTES):
                return file
    return None


def read_metashape(file: Path) -> Listing:
    # Each chunk, and each component of one, was aligned on its own, and has coordinates of its own.
    parts: dict[tuple[Element, str | None], list[Element]] = defaultdict(list)
    root = _parse(file)
    total = unaligned = disabled = 0
    for chunk in [root] if root.tag == "chunk" else root.findall("chunk") + root.findall("chunks/chunk"):
        for camera in chunk.iterfind("cameras//camera"):
            total += 1
            if camera.find("transform") is None:
                unaligned += 1
            elif camera.get("enabled") in ("false", "0"):
                disabled += 1
            else:
                parts[chunk, camera.get("component_id")].append(camera)
    checks.check_count(file, total)
    if not parts:
        raise RayloomError(f"{file}: has no aligned cameras; align the photographs in Metashape and use Export Cameras")
    (chunk, component), cameras = max(parts.items(), key=lambda part: len(part[1]))

    to_world = _to_world(chunk, component, str(file))
    sensors = {sensor.get("id"): sensor for sensor in chunk.iterfind("sensors/sensor")}
    groups = {camera: group.get("label") for group in chunk.iterfind("cameras/group") for camera in group}
    finder = ImageFinder(file.parent, [*image_folders(file.parent), ".", "photos"], home="images")
    frames = []
    for camera in cameras:
        label = camera.get("label", "")
        where = f"{file}: camera {label[-100:]!r}"
        if camera.get("sensor_id") not in sensors:
            raise RayloomError(f"{where}: its sensor is not in the file; export the cameras again")
        local = _numbers(camera, "transform", 16, where).reshape(4, 4)
        pose = checks.rigid_pose(to_world @ checks.rigid_pose(local, where), where)
        grouped = f"{groups.get(camera)}/{label}"
        listed = grouped if camera in groups and finder.find(grouped) else label
        frames.append(Frame.fixed(listed, _calibration(sensors[camera.get("sensor_id")], pose, where)))
    skipped = {
        "are not aligned": unaligned,
        "are disabled": disabled,
        "are outside the largest component": total - unaligned - disabled - len(cameras),
    }
    notes = [f"{count} of {total} cameras {cause} and were skipped" for cause, count in skipped.items() if count]
    return Listing("metashape", file, finder, frames, notes)


def _parse(file: Path) -> Element:
    with checks.reading(file, checks.MAX_CAMERA_BYTES):
        try:
            return ElementTree.parse(file, ElementTree.XMLParser(target=_Builder())).getroot()
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise RayloomError(f"{file}: is not plain, complete XML ({error}); export the cameras again") from error


def _numbers(parent: Element, tag: str, count: int, where: str) -> NDArray[np.float64]:
    values = checks.numbers(parent.findtext(tag, "").split(), f"<{tag}>", where)
    if len(values) != count or len(parent.findall(tag)) > 1:
        expected = "one number" if count == 1 else f"{count} numbers"
        raise RayloomError(f"{where}: <{tag}> is not {expected}; export the cameras again")
    return values


def _to_world(chunk: Element, component: str | None, where: str) -> NDArray[np.float64]:
    """The component's similarity, or else the chunk's. A file with both has the same one twice."""
    own = [each for each in chunk.iterfind("components/component") if each.get("id") == component]
    matrix = np.eye(4)
    transform = next((found for parent in [*own, chunk] if (found := parent.find("transform")) is not None), None)
    if transform is None:
        return matrix
    if transform.find("rotation") is not None:
        matrix[:3, :3] = _numbers(transform, "rotation", 9, where).reshape(3, 3)
    if transform.find("scale") is not None:
        matrix[:3, :3] *= _numbers(transform, "scale", 1, where)
    if transform.find("translation") is not None:
        matrix[:3, 3] = _numbers(transform, "translation", 3, where)
    return matrix


def _calibration(sensor: Element, pose: NDArray[np.float64], where: str) -> Calibration:
    lens = max(sensor.findall("calibration"), key=lambda each: each.get("class") == "adjusted", default=Element(""))
    resolution = next((found for parent in (lens, sensor) for found in parent.iterfind("resolution")), None)
    if resolution is None:
        raise RayloomError(f"{where}: its sensor has no <resolution>; export the cameras again")
    sides = [resolution.get(side, "") for side in ("width", "height")]
    width, height = checks.numbers(sides, "<resolution>", where).tolist()
    size = width, height
    kind = lens.get("type") or sensor.get("type", "frame")
    if kind == "spherical":  # its pixels are square, so a picture that is not 2:1 leaves out the poles
        sphere = {"w": width, "h": max(height, math.ceil(width / 2)), "cy": height / 2}
        return calibrated(pose, size, "EQUIRECTANGULAR", sphere, where)
    if kind not in ("frame", "fisheye", "equidistant_fisheye"):
        raise RayloomError(f"{where}: the lens model {reprlib.repr(kind)} is not supported; export undistorted photos")

    terms = defaultdict(float, {t: _numbers(lens, t, 1, where).item() for t in _TERMS if lens.find(t) is not None})
    if terms["p3"] or terms["p4"]:
        raise RayloomError(f"{where}: <p3> and <p4> are not supported; optimise the cameras without them")
    if "f" in terms:
        terms["fx"], terms["fy"], terms["skew"] = terms["f"] + terms["b1"], terms["f"], terms["b2"]
        terms["cx"], terms["cy"] = width / 2 + terms["cx"], height / 2 + terms["cy"]
    elif "fx" not in terms:  # PhotoScan's form, whose principal point counts from the corner
        raise RayloomError(f"{where}: its sensor has no calibration; align the photographs before exporting")
    terms["p1"], terms["p2"] = terms["p2"], terms["p1"]  # OpenCV numbers them the other way
    if kind != "frame":
        return calibrated(pose, size, "THIN_PRISM_FISHEYE", terms, where)
    terms["r8"], terms["k4"] = terms["k4"], 0.0
    return calibrated(pose, size, "FULL_OPENCV", terms, where)
