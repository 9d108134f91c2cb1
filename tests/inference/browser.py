"""A minimal client of the DevTools protocol, for a headless Chromium without network access."""

import itertools
import json
import subprocess
from contextlib import contextmanager

FLAGS = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--remote-debugging-pipe"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND"]


class BrowserTab:
    def __init__(self, process):
        self._process, self._ids, self._session, self.events = process, itertools.count(), {}, []
        target = self.send_command("Target.createTarget", url="about:blank")
        self._session = self.send_command("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send_command(f"{domain}.enable")

    def send_command(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._read_message()).get("id") != request["id"]:
            pass
        assert "error" not in message, message
        return message["result"]

    def open_page(self, path, width=1400):
        self.send_command(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False
        )
        start = len(self.events)
        self.send_command("Page.navigate", url=path.as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self.events[start:]):
            self._read_message()

    def run_script(self, expression):
        response = self.send_command("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def _read_message(self):
        data = bytearray()
        while (byte := self._process.stdout.read(1)) != b"\0":
            assert byte, "Chromium exited"
            data += byte
        message = json.loads(data)
        self.events += [message] if "method" in message else []
        return message


@contextmanager
def open_browser(profile_directory):
    """Chromium reads commands from file descriptor 3, and writes to 4."""
    command = ["sh", "-c", 'exec timeout 120 chromium "$@" 3<&0 4>&1 >/dev/null', "sh", *FLAGS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, f"--user-data-dir={profile_directory}"], **pipes) as process:
        yield BrowserTab(process)  # Closing its input ends Chromium.
