"""Stands between a client and the S3 server, so that a test can act at an exact request."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SLOW_DOWN = (503, b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>")


@contextlib.contextmanager
def s3_proxy(server, intercept):
    """Yields an endpoint. `intercept(method, path, headers)` runs first, and may answer (status, body)."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            with contextlib.suppress(ConnectionError):  # the client was killed
                super().handle()

        def relay(self):
            body = self._body()
            if answer := intercept(self.command, self.path, self.headers):
                self._answer(answer[0], [("Content-Length", len(answer[1]))], answer[1])
                return
            try:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as upstream:
                    upstream.request(self.command, self.path, body, dict(self.headers))
                    response = upstream.getresponse()
                    content = response.read()
                headers = [pair for pair in response.getheaders() if pair[0] != "Transfer-Encoding"]
                sized = [("Content-Length", len(content))] if response.chunked else []
                self._answer(response.status, headers + sized, content)
            except (OSError, http.client.HTTPException):
                self.close_connection = True  # as the dead server's own socket would

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

        def _body(self):
            if self.headers["Transfer-Encoding"] != "chunked":
                return self.rfile.read(int(self.headers["Content-Length"] or 0))
            pieces = []
            while True:
                pieces.append(self.rfile.readline())
                size = int(pieces[-1], 16)
                pieces.append(self.rfile.read(size + 2))
                if not size:
                    return b"".join(pieces)

        def _answer(self, status, headers, content):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        def log_message(self, *_):
            pass

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 128

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()
