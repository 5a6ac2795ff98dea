"""Asks a running TensorBoard or MLflow server for what viewers_test.cpp has logged."""

import io
import json
import sys
import time
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from PIL import Image

check, url = sys.argv[1:]
PROJECT = "a b&c'"
CURVE = [(step, step + (100 if step > 5 else 0)) for step in range(1, 11)]
EVALUATED = [(5, 50), (10, 90)]


def get(route, body=None, kind="text/plain", **query):
    request = Request(f"{url}/{route}?{urlencode(query)}", body, {"Content-Type": kind})
    with urlopen(request, timeout=30) as reply:
        return reply.read()


def eventually(work):
    deadline = time.monotonic() + 170
    while True:
        try:
            return work()
        except (OSError, AssertionError, ValueError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def check_picture(data):
    picture = Image.open(io.BytesIO(data))
    assert (picture.mode, picture.size) == ("RGB", (4, 2))
    assert picture.getpixel((3, 1)) == (7, 15, 23)


def tensorboard_server():
    (run,) = json.loads(get("data/runs"))

    def plugin(route, tag):
        return json.loads(get(f"data/plugin/{route}", run=run, tag=tag))

    for tag, expected in (("loss", CURVE), ("accuracy (%)", EVALUATED)):
        curve = [(step, value) for _, step, value in plugin("scalars/scalars", tag)]
        assert curve == expected, curve
    (text,) = plugin("text/text", "sample")
    assert "größer" in text["text"]
    ((_, step, bins),) = plugin("histograms/histograms", "weights")
    assert (step, bins[0][0], bins[-1][1]) == (10, 0, 99)
    assert sum(count for *_, count in bins) == 100
    (image,) = plugin("images/images", "picture")
    with urlopen(f"{url}/data/plugin/images/individualImage?{image['query']}") as reply:
        check_picture(reply.read())
    request = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}
    groups = json.loads(get("data/plugin/hparams/session_groups", json.dumps(request).encode()))
    (group,) = groups["sessionGroups"]
    assert group["hparams"] == {"lr": 0.25, "note": "größer", "on": True}, group
    assert group["hparams"]["on"] is True
    return run


def tensorboard():
    """The server reads with its fast loader, and scripts with this one."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("logs/" + eventually(tensorboard_server)).Reload()
    for tag, expected in (("loss", CURVE), ("accuracy (%)", EVALUATED)):
        curve = [(point.step, point.value) for point in events.Scalars(tag)]
        assert curve == expected, curve


def mlflow_is_up():
    eventually(lambda: get("health"))


def mlflow():
    def call(name, body=None, **query):
        data = json.dumps(body).encode() if body else None
        return json.loads(get(f"api/2.0/mlflow/{name}", data, "application/json", **query))

    def curve(key):
        points = call("metrics/get-history", run_id=run_id, metric_key=key)["metrics"]
        return sorted((point["step"], point["value"]) for point in points)

    def values(kind):
        return {item["key"]: item["value"] for item in run["data"][kind]}

    experiment = call("experiments/get-by-name", experiment_name=PROJECT)["experiment"]
    (run,) = call("runs/search", {"experiment_ids": [experiment["experiment_id"]]})["runs"]
    run_id = run["info"]["run_id"]
    assert run["info"]["status"] == "FINISHED"
    assert values("params") == {"lr": "0.25", "note": "größer", "on": "True"}
    assert values("tags")["team"] == "vision"
    assert curve("loss") == [(step, step) for step in range(1, 9)] + CURVE[8:]
    assert curve("loss.try2") == CURVE[5:8]
    assert curve("accuracy _x28__x25__x29_") == EVALUATED
    metrics = values("metrics")
    assert (metrics["lost"], metrics["weights/mean"]) == ("NaN", 49.5)
    assert (metrics["_x2E_./up"], metrics["_xC2__xB0_C"]) == (1, 2)
    assert not [key for key in metrics if "try" in key and key != "loss.try2"], metrics
    assert get("get-artifact", run_id=run_id, path="sample/10.txt").decode() == "größer <b>"
    check_picture(get("get-artifact", run_id=run_id, path="picture/10.png"))


globals()[check]()
