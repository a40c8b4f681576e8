import os
import shutil
import socket
import threading
import time

import pytest
import uvicorn
from fastapi import FastAPI
from selenium import webdriver

from granules import Graph, Schedule, dataset

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
    "--disable-background-networking", "--disable-component-update",
]  # fmt: skip
MARKUP = "<img src=x><b>bold</b>"

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs Chromium and its driver")


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS + ["--no-sandbox"] * as_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as chromium:
        yield chromium


@pytest.fixture
def mounted(rt):
    app, board = FastAPI(), rt.dashboard_app()
    app.mount("/ops/granules", board)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/ops/granules#{board.token}"
        server.should_exit = True
        thread.join()


def source(ctx):
    for _ in range(20):
        ctx.emit("x" * 500)


def slow(ctx):
    for _ in ctx.messages():
        time.sleep(0.02)


def fail(ctx):
    raise ValueError(MARKUP)


def test_the_page_shows_jobs_as_text_and_says_when_the_runtime_is_gone(
    rt, browser, mounted, eventually, tmp_path
):
    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return " ".join(browser.execute_script(script, selector))

    graph = Graph()
    first = graph.add(source, schedule=Schedule(every=0.01))
    last = graph.add(slow, name=MARKUP, datasets={"out": dataset("jsonl", tmp_path / "out.jsonl")})
    graph.connect(first, last, capacity=1000)
    graph.connect(last, last, feedback=True)
    rt.submit(graph, metadata={MARKUP: MARKUP})
    failed = rt.submit(fail)
    eventually(failed.done)

    browser.get(rt.dashboard())
    eventually(lambda: MARKUP in texts(".stage.bottleneck") and texts(".edge.bottleneck"))
    eventually(lambda: "time.sleep(0.02)" in texts("#stacks"))
    eventually(lambda: browser.find_elements("css selector", "#timeline .span.round"))
    assert "msg/s" in texts(".edge.feedback")
    assert "out (jsonl)" in texts(".dataset")
    assert f"{MARKUP}: {MARKUP}" in texts("#summary")
    assert "Node 1" in texts("#nodes")
    browser.execute_script(f"document.querySelector('[data-key=\"{failed.id}\"]').click()")
    eventually(lambda: f"ValueError: {MARKUP}" in texts("#errors"))
    assert browser.find_elements("css selector", "#columns img") == []
    assert browser.get_log("browser") == []  # which would list what the page's policy refused

    browser.get(mounted)
    eventually(lambda: MARKUP in texts(".stage"))
    rt.close()
    eventually(lambda: "The runtime is gone" in texts("#notice:not([hidden])"))
    assert MARKUP in texts(".stage")
