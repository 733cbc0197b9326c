import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import rayloom
from rayloom.scene import model_file


def test_a_model_opens_as_it_was_saved(trained, model, still_life):
    opened, camera = rayloom.load(model, device="cpu"), still_life.cameras[-1]
    torch.testing.assert_close(opened.render(camera)[:3], trained.render(camera)[:3], rtol=0, atol=0, equal_nan=True)
    assert (opened.space, opened.history.settings) == (trained.space, trained.history.settings)
    assert (opened.history.cameras[3].pose == still_life.training[3].camera.pose).all()


def test_it_holds_no_path_and_no_optimiser_state(model, still_life):
    stored = model.read_bytes()
    assert still_life.source.name.encode() not in stored and b".png" not in stored
    assert set(safetensors.torch.load(stored)) == {"table", "weights", "occupancy", "step", "cameras", "corrections"}


@given(share=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_any_damage_gets_one_line(model, share, cut):
    stored, damaged = bytearray(model.read_bytes()), model.with_name("damaged.rayloom")
    place = int(share**4 * len(stored))  # often in the header
    stored[place] ^= 0x55
    damaged.write_bytes(stored[:place] if cut else stored)
    with pytest.raises(rayloom.RayloomError, match=r"^[^\n]*damaged\.rayloom: [^\n]*$"):
        rayloom.load(damaged)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text, tensors: text.update(method="hologram"), "no method 'hologram'"),
        (lambda text, tensors: text["settings"].update(log2_entries=40), "log2_entries"),
        (lambda text, tensors: text["settings"].update(levels=32, log2_entries=22), "shape"),
        (lambda text, tensors: text["space"].update(boxes=99), "boxes"),
        (lambda text, tensors: tensors.update(step=torch.zeros(1)), "step"),
        (lambda text, tensors: tensors.update(weights=torch.zeros(3)), "shape"),
        (lambda text, tensors: tensors.pop("occupancy"), "occupancy"),
    ],
)
def test_contents_that_do_not_fit_are_refused(model, tmp_path, change, words):
    contents = model_file.read(model)
    change(*contents)
    model_file.write(tmp_path / "odd.rayloom", contents)
    with pytest.raises(rayloom.RayloomError, match=words):
        rayloom.load(tmp_path / "odd.rayloom")


def test_a_newer_format_asks_for_an_upgrade(trained, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", model_file.FORMAT_VERSION + 1)
        trained.save(tmp_path / "new.rayloom")
    with pytest.raises(rayloom.RayloomError, match="newer"):
        rayloom.load(tmp_path / "new.rayloom")


def test_saving_goes_through_a_link_and_never_over_a_folder(trained, tmp_path):
    (tmp_path / "link").symlink_to("target")
    trained.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and rayloom.load(tmp_path / "target").history.steps
    with pytest.raises(rayloom.RayloomError, match="regular file"):
        trained.save(tmp_path)
