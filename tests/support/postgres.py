"""A PostgreSQL server of the tests' own, on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import psycopg
import pytest

from run import find_postgres
from tests.support import wait_until

PASSWORD = "s3cret-w0rd"


class Postgres:
    def __init__(self):
        if not (programs := find_postgres()):
            give_up = pytest.fail if os.environ.get("TOKENPACE_TEST_POSTGRES") == "required" else pytest.skip
            give_up("PostgreSQL's server is not installed. Install it, or put the folder with `initdb` on PATH.")
        self._programs = programs
        self._folder = Path(tempfile.mkdtemp(prefix="tokenpace-postgres-"))  # pytest's folders are closed to others
        self._options = {"cwd": self._folder, "stdout": subprocess.DEVNULL}
        (self._folder / "password").write_text(PASSWORD)
        if os.name == "posix" and os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(self._folder, "nobody")
            self._options["user"] = "nobody"
        initdb = ["-Ddata", "-Utester", "--pwfile=password", "--auth=md5", "-EUTF8", "--no-locale", "--no-sync"]
        subprocess.run([programs / "initdb", *initdb], check=True, **self._options)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.start()

    def start(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", "fsync": "off"}
        command = [self._programs / "postgres", "-Ddata", *(f"--{name}={value}" for name, value in settings.items())]
        self._server = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._options)
        wait_until(self._answers)

    def stop(self):
        self._server.send_signal(signal.SIGINT)
        self._server.wait()

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    @contextlib.contextmanager
    def frozen(self):
        """Its ports stay open, and nothing answers."""
        server = psutil.Process(self._server.pid)
        server.suspend()
        processes = [server, *server.children()]
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgres://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def _answers(self):
        assert self._server.poll() is None, "PostgreSQL did not start"
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
            return True


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
