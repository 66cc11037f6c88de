"""A local S3 server, which is moto's, with a log of its requests and a way to make some of them fail."""

import logging
import threading
from contextlib import contextmanager
from typing import NamedTuple

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

KEY, SECRET = "AKIALOCALTESTKEY", "local-test-secret-7f3a"
BUCKET = "runs"


class Served(NamedTuple):
    method: str
    key: str
    query: str
    sent: int


class Server:
    def __init__(self):
        self.log, self.fails, self._app = [], lambda request: False, create_backend_app("s3")

    def __call__(self, environ, start_response):
        request = Request(environ)
        if self.fails(request):
            response = Response("<Error><Code>AccessDenied</Code><Message>no</Message></Error>", 403)
        else:
            response = Response.from_app(self._app, environ, buffered=True)
        key = request.path.removeprefix(f"/{BUCKET}/")
        self.log.append(Served(request.method, key, request.query_string.decode(), len(response.get_data())))
        return response(environ, start_response)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        self.log.clear()
        return f"s3://{BUCKET}/{prefix}"

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def keys(self, prefix):
        listed = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/").get("Contents", [])
        return [item["Key"].removeprefix(f"{prefix}/") for item in listed]

    def download(self, prefix, folder):
        for key in self.keys(prefix):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.client.get_object(Bucket=BUCKET, Key=f"{prefix}/{key}")["Body"].read())
        return folder

    def created(self):
        """The keys of the objects that have been made, in order. An upload in parts ends with a POST."""
        return [
            served.key
            for served in self.log
            if (served.method, "uploadId" in served.query) in (("PUT", False), ("POST", True))
        ]


@contextmanager
def serving(monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    listening = make_server("127.0.0.1", 0, server, threaded=True)
    threading.Thread(target=listening.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listening.port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    server.client = boto3.Session().client("s3")
    server.client.create_bucket(Bucket=BUCKET)
    try:
        yield server
    finally:
        from moto.s3.models import s3_backends

        listening.shutdown()
        s3_backends.reset()
