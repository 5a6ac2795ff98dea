"""Asks a running TensorBoard or MLflow server for what viewers_test.cpp has logged."""

import io
import json
import math
import sys
import time
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from PIL import Image

check, url = sys.argv[1:]
PROJECT = "a b&c'"
CURVE = [(step, step + (100 if step > 5 else 0)) for step in range(1, 11)]


def get(path, body=None, **query):
    request = Request(f"{url}/{path}?{urlencode(query)}", body, {"Content-Type": "text/plain"})
    with urlopen(request, timeout=30) as reply:
        return reply.read()


def eventually(work):
    deadline = time.monotonic() + 120
    while True:
        try:
            return work()
        except (OSError, AssertionError, ValueError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def check_picture(file):
    picture = Image.open(file)
    assert (picture.mode, picture.size) == ("RGB", (4, 2))
    assert picture.getpixel((3, 1)) == (7, 15, 23)


def tensorboard():
    (run,) = json.loads(get("data/runs"))

    def plugin(route, tag):
        return json.loads(get(f"data/plugin/{route}", run=run, tag=tag))

    curve = [(step, value) for _, step, value in plugin("scalars/scalars", "train/loss")]
    assert curve == CURVE, curve
    assert plugin("scalars/scalars", "accuracy (%)")[0][2] == 90
    assert "größer" in plugin("text/text", "sample")[0]["text"]
    ((_, step, bins),) = plugin("histograms/histograms", "weights")
    assert (step, bins[0][0], bins[-1][1]) == (10, 0, 99)
    assert sum(count for *_, count in bins) == 100
    (image,) = plugin("images/images", "picture")
    with urlopen(f"{url}/data/plugin/images/individualImage?{image['query']}") as reply:
        check_picture(io.BytesIO(reply.read()))
    request = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}
    groups = json.loads(get("data/plugin/hparams/session_groups", json.dumps(request).encode()))
    (group,) = groups["sessionGroups"]
    assert (group["hparams"]["lr"], group["hparams"]["note"]) == (0.25, "größer"), group


def only_run():
    from mlflow import MlflowClient

    get("health")
    client = MlflowClient(url)
    experiment = client.get_experiment_by_name(PROJECT)
    assert experiment is not None
    (run,) = client.search_runs([experiment.experiment_id])
    return client, run


def mlflow_catches_up():
    _, run = only_run()
    assert (run.info.status, run.data.metrics.get("train/loss")) == ("RUNNING", 8)


def mlflow():
    client, run = only_run()
    key = run.info.run_id
    assert run.info.status == "FINISHED"
    assert run.data.params == {"lr": "0.25", "note": "größer", "attempt": "0"}
    history = sorted(client.get_metric_history(key, "train/loss"), key=lambda m: m.timestamp)
    assert sorted({metric.step: metric.value for metric in history}.items()) == CURVE
    assert run.data.metrics["accuracy ___"] == 90
    assert math.isnan(run.data.metrics["lost"])
    assert run.data.metrics["weights/mean"] == 49.5
    with open(client.download_artifacts(key, "sample/10.txt", "."), encoding="utf-8") as text:
        assert text.read() == "größer <b>"
    check_picture(client.download_artifacts(key, "picture/10.png", "."))


if check == "mlflow":
    mlflow()
else:
    eventually(globals()[check])
