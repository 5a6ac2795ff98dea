"""A stand-in for an MLflow server on loopback, for outages that the real one cannot stage.

It writes its port to the file `port`, and all that it knows to `state.json` before each answer.
While the file `outage` exists it holds "PART STATUS COUNT": the next COUNT requests with PART in
their path get that status, or no answer if it is 0. With --tls it signs its own `cert.pem`.
"""

import json
import re
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from urllib.parse import parse_qsl, unquote, urlsplit

state = {"experiments": [], "runs": [], "requests": []}
lock = threading.Lock()


class Refusal(Exception):
    pass


def publish(name, text):
    Path("new").write_text(text)
    Path("new").replace(name)


def described(run):
    latest = {point["key"]: point for point in sorted(run["metrics"], key=lambda p: p["step"])}
    params = [{"key": key, "value": value} for key, value in run["params"].items()]
    return {"info": run["info"], "data": {"metrics": list(latest.values()), "params": params}}


def log_batch(run, body):
    for item in body.get("metrics", []) + body.get("params", []) + body.get("tags", []):
        if not re.fullmatch(r"[/\w.\- :]*", item["key"]) or item["key"] == "forbidden":
            raise Refusal(400)
    run["metrics"] += body.get("metrics", [])
    for kind in ("params", "tags"):
        run[kind].update({item["key"]: item["value"] for item in body.get(kind, [])})


def create_run(body):
    key = str(len(state["runs"]))
    info = {"run_id": key, "status": "RUNNING", "artifact_uri": f"mlflow-artifacts:/{key}"}
    info["experiment"] = state["experiments"][int(body["experiment_id"])]
    run = {"info": info, "metrics": [], "params": {}, "tags": {}, "files": {}}
    log_batch(run, body)
    state["runs"].append(run)
    return {"run": described(run)}


def answer(call, body):
    run = state["runs"][int(body["run_id"])] if "run_id" in body else {}
    match call:
        case "experiments/get-by-name":
            key = state["experiments"].index(body["experiment_name"])
            return {"experiment": {"experiment_id": str(key)}}
        case "experiments/create":
            state["experiments"].append(body["name"])
            return {"experiment_id": str(len(state["experiments"]) - 1)}
        case "runs/search":
            mark = body["filter"].split("'")[1]
            return {"runs": [described(r) for r in state["runs"] if r["tags"]["accel_run"] == mark]}
        case "runs/create":
            return create_run(body)
        case "runs/get":
            return {"run": described(run)}
        case "metrics/get-history":
            points = [point for point in run["metrics"] if point["key"] == body["metric_key"]]
            end = int(body.get("page_token", 0)) + 3
            token = str(end) if end < len(points) else ""
            return {"metrics": points[end - 3 : end], "next_page_token": token}
        case "runs/log-batch":
            log_batch(run, body)
        case "runs/update":
            run["info"]["status"] = body["status"]
    return {}


class Handler(BaseHTTPRequestHandler):
    def respond(self, data):
        url = urlsplit(self.path)
        outage = Path("outage")
        if outage.exists():
            part, status, count = outage.read_text().split()
            if part in url.path and int(count) > 0:
                publish("outage", f"{part} {status} {int(count) - 1}")
                raise Refusal(int(status))
        if self.command == "PUT":
            key, path = unquote(url.path).split("/artifacts/", 1)[1].split("/", 1)
            state["runs"][int(key)]["files"][path] = data.decode("latin-1")
            return {}
        body = json.loads(data) if data else dict(parse_qsl(url.query))
        try:
            return answer(url.path.removeprefix("/api/2.0/mlflow/"), body)
        except (ValueError, IndexError):
            raise Refusal(404) from None

    def do_GET(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with lock:
            state["requests"].append({"path": self.path, **self.headers})
            try:
                status, reply = 200, self.respond(data)
            except Refusal as refusal:
                # As a careless gateway does, it quotes the credentials.
                quoted = self.headers.get("Authorization", "no")
                status, reply = refusal.args[0], {"error_code": "X", "message": quoted}
            publish("state.json", json.dumps(state))
        if status == 0:
            threading.Event().wait()
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(json.dumps(reply))))
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass


server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
if "--tls" in sys.argv:
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
publish("state.json", json.dumps(state))
publish("port", str(server.server_address[1]))
server.serve_forever()
