"""Real servers for tests, on loopback: S3 (SeaweedFS), Kubernetes' API server and MLflow.

`make services` installs the first two. Without them a test skips, unless RAYFT_REQUIRE_SERVICES=1.
"""

import contextlib
import functools
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pyarrow.fs import AwsDefaultS3RetryStrategy, S3FileSystem

REPOSITORY = Path(__file__).resolve().parents[2]
_START_LIMIT_S = 180


def unavailable(reason):
    if os.environ.get("RAYFT_REQUIRE_SERVICES") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name):
    path = REPOSITORY / ".services" / "bin" / name
    if not path.exists():
        unavailable(f"{name} is not installed: run `make services`")
    return str(path)


def free_ports(count):
    with contextlib.ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class Server:
    """A process group with a log, started until `is_ready` and stopped by force."""

    def __init__(self, command, log, is_ready, environment=None):
        self._command, self.log, self._is_ready = [str(word) for word in command], log, is_ready
        self._environment = {**os.environ, **(environment or {})}
        self._process = None

    def start(self):
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                stdout=log,
                stderr=log,
                cwd=self.log.parent,
                env=self._environment,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_LIMIT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if self._is_ready():
                    return
            time.sleep(0.2)
        self.kill()
        pytest.fail(f"{self._command[0]} did not start:\n{self.log.read_text()[-3000:]}", pytrace=False)

    def kill(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class S3Server(Server):
    bucket = "rayft-test"

    def __init__(self, folder):
        self._keys = {"access_key": secrets.token_hex(8), "secret_key": secrets.token_hex(16)}
        credentials = {"accessKey": self._keys["access_key"], "secretKey": self._keys["secret_key"]}
        identity = {
            "name": "tests",
            "credentials": [credentials],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
        flags = [
            f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = free_ports(len(flags))
        self.port, self._ports = ports[0], ports
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": self._keys["access_key"],
            "AWS_SECRET_ACCESS_KEY": self._keys["secret_key"],
        }
        command = [
            *(
                program("weed"),
                "-logtostderr",
                "server",
                "-s3",
                f"-dir={folder}",
                f"-s3.config={folder}/identities.json",
            ),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"),
            *(
                f"-filer.localSocket={folder}/f.sock",
                f"-s3.localSocket={folder}/s.sock",
                "-s3.port.iceberg=0",
            ),
            *(
                "-master.peers=none",
                "-master.volumeSizeLimitMB=1024",
                "-volume.max=64",
                "-volume.minFreeSpace=0",
            ),
            *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
        ]
        super().__init__(command, folder / "weed.log", self._takes_writes)

    @functools.cached_property
    def client(self):
        """Arrow's plain client, to see the store without rayft's code. There is one, since
        making another would wait for every request under way."""
        return S3FileSystem(
            **self._keys,
            endpoint_override=f"127.0.0.1:{self.port}",
            scheme="http",
            region="us-east-1",
            allow_bucket_creation=True,
            retry_strategy=AwsDefaultS3RetryStrategy(0),
        )

    def new_uri(self):
        return f"s3://{self.bucket}/{secrets.token_hex(4)}"

    def __exit__(self, *_):
        self.kill()
        for port in self._ports:  # SeaweedFS puts these where it likes
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    def _takes_writes(self):
        self.client.create_dir(self.bucket)
        with self.client.open_output_stream(f"{self.bucket}/ready") as file:
            file.write(b"x" * 10_000)
        return True


@pytest.fixture(scope="session")
def s3_server():
    # Not under pytest's folder, whose path can be too long for the server's Unix sockets.
    with tempfile.TemporaryDirectory(prefix="weed") as folder, S3Server(Path(folder)) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The S3 server, with the environment pointing at it and at nothing else."""
    for name in list(os.environ):
        if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def web_identity(s3, tmp_path):
    """The variables of a pod with a role. The server's keys take precedence, so no token is sent."""
    (tmp_path / "token").write_text("generated")
    return {
        "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/rayft",
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"),
        "AWS_ENDPOINT_URL_STS": s3.environment["AWS_ENDPOINT_URL"],
        "AWS_REGION": "us-east-1",
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against an API server that knows KubeRay's schemas. It has no nodes and no operator.

    `kubectl.scheduler()` is Kubernetes' scheduler for that server.
    """
    schemas = sorted(Path(os.environ.get("KUBERAY_SCHEMAS") or os.devnull).glob("ray.io_*.yaml"))
    if not schemas:
        unavailable("KUBERAY_SCHEMAS must name a folder that holds KubeRay's ray.io_*.yaml")
    folder = tmp_path_factory.mktemp("kubernetes")
    store_port, peer_port, api_port = free_ports(3)
    store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},tests,1,system:masters\n")
    (folder / "kubeconfig").write_text("")
    (folder / "accounts.key").write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    client = [
        *(program("kubectl"), f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}/cache"),
        *(f"--server=https://127.0.0.1:{api_port}", f"--token={token}"),
        f"--certificate-authority={folder}/apiserver.crt",
    ]

    def run(*arguments, text=None):
        return subprocess.run([*client, *map(str, arguments)], input=text, capture_output=True, text=True)

    def scheduler():
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "tests",
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "clusters": [
                {
                    "name": "tests",
                    "cluster": {
                        "server": f"https://127.0.0.1:{api_port}",
                        "certificate-authority": f"{folder}/apiserver.crt",
                    },
                }
            ],
        }
        (folder / "scheduler.json").write_text(json.dumps(settings))
        flags = (f"--kubeconfig={folder}/scheduler.json", "--leader-elect=false", "--secure-port=0")
        return Server([program("kube-scheduler"), *flags], folder / "scheduler.log", lambda: True)

    run.scheduler = scheduler
    etcd = [
        *(program("etcd"), f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}"),
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
    ]
    api = [
        *(program("kube-apiserver"), f"--etcd-servers={store}", f"--cert-dir={folder}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={api_port}"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
        *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-account-issuer=tests"),
        *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
    ]
    with (
        Server(etcd, folder / "etcd.log", lambda: _answers(f"{store}/health")),
        Server(api, folder / "api.log", lambda: run("get", "--raw=/readyz").returncode == 0),
    ):
        files = [f"--filename={schema}" for schema in schemas]
        result = run("apply", "--server-side", *files)
        assert result.returncode == 0, result.stderr
        deadline = time.monotonic() + _START_LIMIT_S
        # `wait` fails at once, rather than waiting, on a schema that has no conditions yet.
        while (result := run("wait", "--for=condition=Established", *files)).returncode:
            assert time.monotonic() < deadline, result.stderr
            time.sleep(0.5)
        yield run


@pytest.fixture
def mlflow_server(tmp_path):
    """The address of a real `mlflow server`."""
    (port,) = free_ports(1)
    address = f"http://127.0.0.1:{port}"
    command = [
        *(sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"),
        f"--backend-store-uri=sqlite:///{tmp_path}/server.db",
        f"--artifacts-destination={tmp_path}/artifacts",
    ]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with Server(command, tmp_path / "mlflow.log", lambda: _answers(f"{address}/health"), quiet):
        yield address


def _answers(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
        return True
