"""A local S3 server (moto) whose requests can be watched, held and made to fail."""

import logging
import random
import threading
from contextlib import contextmanager

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

SECRET = "a-secret-that-must-not-leak"
FAULTS = [(503, "SlowDown"), (500, "InternalError"), (500, "lost answer")]


class S3:
    def __init__(self):
        self.failing, self.failed, self.requests = 0.0, 0, []
        self.before = lambda request: None
        self._random, self._lock = random.Random(0), threading.Lock()
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server.port}",
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id="test-key",
            aws_secret_access_key=SECRET,
        )

    def _answer(self, environ, start):
        request = Request(environ)
        request.get_data()
        self.before(request)
        with self._lock:
            fault = self._random.random() < self.failing and self._random.choice(FAULTS)
            if not fault or fault[1] == "lost answer":
                environ = environ | {"wsgi.input": request._get_stream_for_parsing()}
                answer = Response.from_app(self._moto, environ, buffered=True)
                self.requests.append((request.method, request.path, len(answer.get_data())))
            if fault:
                self.failed += 1
                answer = Response(f"<Error><Code>{fault[1]}</Code></Error>", fault[0])
        return answer(environ, start)

    def upload(self, folder, address):
        bucket, _, prefix = address.removeprefix("s3://").partition("/")
        for path in (path for path in folder.rglob("*") if path.is_file()):
            key = f"{prefix}/{path.relative_to(folder)}"
            self.client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        return address

    def download(self, address, folder):
        bucket, _, prefix = address.removeprefix("s3://").partition("/")
        for found in self.client.list_objects_v2(Bucket=bucket, Prefix=prefix + "/")["Contents"]:
            path = folder / found["Key"].removeprefix(prefix + "/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.client.get_object(Bucket=bucket, Key=found["Key"])["Body"].read())
        return folder

    def sent(self, suffix):
        """How many bytes it has sent of the objects whose names end so."""
        return sum(n for verb, path, n in self.requests if verb == "GET" and path.endswith(suffix))


@contextmanager
def serving():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3()
    threading.Thread(target=s3.server.serve_forever, daemon=True).start()
    s3.client.create_bucket(Bucket="lab")
    try:
        yield s3
    finally:
        s3.server.shutdown()
