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
from latentpilot.data import DatasetWriter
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
        "Nearest frames",
        "Things that move",
        "Denoising",
        "Sensitivity to light",
        "Dead and redundant dimensions",
        "Traversals",
        "Map of the latents",
        "Actions, rewards and sensors",
    ]
    assert min(page.evaluate("[...document.images].map(image => image.naturalWidth)")) > 0
    assert all(name in page.inner_text("body") for name in (str(folder), sensor, '"<s>"'))
    assert page.locator("i, u, s").count() == 0
