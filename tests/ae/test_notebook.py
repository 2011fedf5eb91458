"""The notebook and the report, in a real browser."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from latentpilot.ae import inspect_encoder, load_encoder
from latentpilot.data import DatasetWriter, LatentpilotError
from latentpilot.data.spec import infer_spec

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "inspect_latents.ipynb"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE = 120


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the browser extra")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("chromium is not on PATH")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=QUIET) as browser,
    ):
        # Tall enough for the whole notebook, because JupyterLab draws only the cells in view.
        page = browser.new_page(viewport={"width": 1300, "height": 2900})
        page.set_default_timeout(1000 * PATIENCE)
        yield page


@pytest.fixture
def notebook_url(tmp_path):
    """A copy of the notebook in an empty folder, served by a JupyterLab of its own."""
    pytest.importorskip("jupyterlab", reason="needs the notebook extra")
    shutil.copy(NOTEBOOK, tmp_path)
    token, home = secrets.token_hex(), tmp_path / ".jupyter"
    folders = {f"JUPYTER_{name}_DIR": str(home) for name in ("CONFIG", "DATA", "RUNTIME")}
    options = [
        "--no-browser",
        "--ip=127.0.0.1",
        "--port=0",
        "--allow-root",
        "--expose-app-in-browser",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LanguageServerManager.autodetect=False",
    ]
    environment = os.environ | folders | {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(home)}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment) as server:
        try:
            # The server writes this page once it has written its address.
            deadline = time.monotonic() + PATIENCE
            while not list(home.glob("jpserver-*-open.html")):
                assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
                time.sleep(0.1)
            port = json.loads(next(home.glob("jpserver-*.json")).read_text())["port"]
            yield f"http://127.0.0.1:{port}/doc/tree/{NOTEBOOK.name}?token={token}"
        finally:
            server.terminate()


def test_the_notebook_is_stored_without_outputs():
    cells = json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.parametrize("folder", ["rnus", "~/absent"])
def test_the_notebook_writes_nothing_at_a_mistyped_path(folder, tmp_path, monkeypatch):
    pytest.importorskip("ipywidgets", reason="needs the notebook extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    cells = [cell for cell in json.loads(NOTEBOOK.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    code = "\n".join("".join(cell["source"]) for cell in cells).replace('"runs/', f'"{folder}/')
    with pytest.raises(LatentpilotError, match=r"^[^~]*does not exist"):
        exec(code, {})
    assert not list(tmp_path.iterdir())


def test_the_notebook_runs_in_an_empty_folder_and_its_sliders_work(notebook_url, page, tmp_path):
    def wait_for_new(image, before):
        page.wait_for_function(
            "([image, before]) => image.src != before && image.complete && image.naturalWidth",
            arg=[image.element_handle(), before],
        )

    def pixels(image):
        return image.evaluate(
            """image => {
                const canvas = Object.assign(document.createElement("canvas"), {width: 200, height: 200});
                canvas.getContext("2d").drawImage(image, 0, 0, 200, 200);
                return canvas.toDataURL();
            }"""
        )

    def after_click(control, image, share=0.9):
        source, box = image.get_attribute("src"), control.bounding_box()
        control.click(position={"x": share * box["width"], "y": box["height"] / 2})
        wait_for_new(image, source)
        return pixels(image)

    page.goto(notebook_url)
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'")
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    assert not page.locator(".jp-OutputArea").filter(has_text="Traceback").all_inner_texts()
    outputs = page.locator(".jp-OutputArea-output:has(.jupyter-widgets)")
    sliders, ranking, blend, timeline = (outputs.nth(index) for index in range(4))
    wait_for_new(timeline.locator("img"), "")

    latent_dim = load_encoder(tmp_path / "runs" / "pendulum.safetensors").latent_dim
    tracks, (frame, decoded) = sliders.locator(".noUi-target"), sliders.locator("img").all()
    assert tracks.count() == 1 + latent_dim
    start, first_frame = pixels(decoded), pixels(frame)
    assert after_click(tracks.nth(1), decoded, 0.97) != start
    assert pixels(frame) == first_frame
    assert after_click(sliders.get_by_role("button", name="Reset"), decoded) == start
    assert after_click(tracks.nth(0), frame) != first_frame

    assert ranking.locator("tr").count() == 1 + min(12, latent_dim)
    for track, image in (
        (blend.locator(".noUi-target").nth(2), blend.locator("img").nth(1)),
        (timeline.locator(".noUi-target"), timeline.locator("img")),
    ):
        assert pixels(image) != after_click(track, image)
    page.screenshot(path=tmp_path / "notebook.png")


def test_the_report_stands_alone_and_shows_names_as_text(page, tmp_path):
    folder, sensor, rng = tmp_path / "<i>R&D é", "sensors/<u>angle", np.random.default_rng(0)
    with DatasetWriter(folder, {"<s>": infer_spec((32, 32, 3), np.uint8)}) as writer:
        for index, x in enumerate(rng.integers(0, 26, 200)):
            frame = np.zeros((32, 32, 3), np.uint8)
            frame[12:18, x : x + 6] = 255
            writer.add(index // 20, {"<s>": frame}, {sensor: x})
    result = inspect_encoder(lambda frames: frames[:, 15, ::4, 0], folder, tmp_path / "report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(result.report.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [result.report.as_uri()]
    top = page.locator("body > :first-child").inner_text()
    assert f"Verdict: {result.verdict}" in top and result.advice in top
    assert page.locator("h2").all_inner_texts() == [
        "Actions, rewards and sensors",
        "Nearest frames",
        "Things that move",
        "Denoising",
        "Sensitivity to light",
        "Dead and redundant dimensions",
        "Map of the latents",
        "Traversals",
    ]
    assert min(page.evaluate("[...document.images].map(image => image.naturalWidth)")) > 0
    assert all(name in page.inner_text("body") for name in (str(folder), sensor, '"<s>"'))
    assert page.locator("i, u, s").count() == 0


@pytest.mark.parametrize("width", [400, 1200])
def test_the_first_screen_shows_the_readings_and_then_what_is_lost(page, tmp_path, width):
    rng = np.random.default_rng(0)
    with DatasetWriter(tmp_path / "frames", {"image": infer_spec((48, 48, 3), np.uint8)}) as writer:
        for index, (x, other) in enumerate(rng.integers(0, 42, (200, 2))):
            frame = np.zeros((48, 48, 3), np.uint8)
            frame[8:14, x : x + 6, 0] = frame[30:36, other : other + 6, 1] = 255
            writer.add(index // 20, {"image": frame}, {"reward": x, f"sensors/{'long' * 15}": x + np.arange(20)})
    result = inspect_encoder(lambda frames: frames[:, 10, ::2, 0], tmp_path / "frames", tmp_path / "report.html")
    assert "lost object" in result.faults and result.summary.startswith("R² from the latent: reward 1.00")
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(result.report.as_uri())

    parts = [page.locator(f"header {name}").first.bounding_box() for name in ("table", ".strip", "code")]
    assert all(box["x"] + box["width"] <= width and box["y"] + box["height"] <= 800 for box in parts)
    assert parts[0]["y"] < parts[1]["y"] or parts[0]["x"] < parts[1]["x"]
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert min(page.evaluate("[...document.images].map(image => image.width)")) >= 64
