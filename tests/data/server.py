"""A loopback server that stands in for MNIST's host, and can misbehave file by file."""

import contextlib
import http.server
import threading


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.files = {}
        self.faults = {}  # name: "silent", "stalls" (halfway) or "slow"
        self.mishaps = {}  # name: for each next request a status, "drops" or "breaks" (halfway)
        self.requested = []
        self.closing = threading.Event()

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.closing.set()
                self.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requested.append(name)
        body, fault = self.server.files.get(name), self.server.faults.get(name)
        if self.server.mishaps.get(name):
            fault = self.server.mishaps[name].pop(0)
        if fault == "silent":
            self.server.closing.wait()
        elif fault == "drops":
            return
        elif isinstance(fault, int):
            self.send_error(fault)
        elif body is None:
            self.send_error(404)
        else:
            with contextlib.suppress(ConnectionError):
                self._send(body, fault)

    def _send(self, body, fault):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        piece = len(body) // 10 + 1
        for count, start in enumerate(range(0, len(body), piece)):
            if fault == "stalls" and count == 5:
                self.server.closing.wait()
            if fault == "breaks" and count == 5:
                return
            if fault == "slow":
                self.server.closing.wait(0.4)
            self.wfile.write(body[start : start + piece])

    def log_message(self, *_):
        pass
