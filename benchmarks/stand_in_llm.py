"""A stand-in for a chat-completions API on loopback, for the benchmarks and the tests."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any, NamedTuple


class RawResponse(NamedTuple):
    status: int
    body: bytes = b'{"error": {"message": "No."}}'
    location: str | None = None


class ChatRequest(NamedTuple):
    path: str
    authorization: str | None
    body: dict[str, Any]

    @property
    def case(self) -> Any:
        return json.loads(self.body["messages"][-1]["content"])["case"]


@dataclass
class StandInLlm:
    respond: Callable[[ChatRequest], str | RawResponse]
    """Returns the text of the model's reply, or a whole response. It may take its time."""
    url: str = ""
    requests: list[ChatRequest] = field(default_factory=list)


def _build_completion(request: ChatRequest, text: str) -> RawResponse:
    """Count four characters as a token."""
    read = sum(len(message["content"]) for message in request.body["messages"]) // 4
    message = {"role": "assistant", "content": text}
    completion = {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 0,
        "model": request.body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": read, "completion_tokens": len(text) // 4},
    }
    return RawResponse(200, json.dumps(completion).encode())


@contextmanager
def run_stand_in(respond: Callable[[ChatRequest], str | RawResponse]) -> Iterator[StandInLlm]:
    llm = StandInLlm(respond)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            request = ChatRequest(self.path, self.headers["authorization"], body)
            llm.requests.append(request)
            if isinstance(response := llm.respond(request), str):
                response = _build_completion(request, response)
            with suppress(ConnectionError):  # The client may have timed out.
                self.send_response(response.status)
                self.send_header("content-type", "application/json")
                self.send_header("content-length", str(len(response.body)))
                if response.location:
                    self.send_header("location", response.location)
                self.end_headers()
                self.wfile.write(response.body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        llm.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield llm
        finally:
            server.shutdown()
