"""A stand-in for Hugging Face, for clusters that cannot reach it. It needs only the standard library.

    python hub.py FOLDER PORT [TOKEN]

FOLDER/COMMIT holds a commit's files, and FOLDER/main names the branch's commit.
"""

import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def hub(folder, token=None):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            asked = re.fullmatch(r"/api/models/org/repo(?:/revision/(\w+))?()|/org/repo/resolve/(\w+)/(.+)", path)
            revision = asked and (asked[1] or asked[3] or "main")
            commit = (folder / "main").read_text() if revision == "main" else revision
            status, self.page = 200, b""
            if token and self.headers["authorization"] != f"Bearer {token}":
                status = 401
            elif not asked or not (folder / commit / (asked[4] or "")).exists():
                status = 404
            elif asked[4]:
                self.page = (folder / commit / asked[4]).read_bytes()
            else:
                files = [{"rfilename": file.name} for file in sorted((folder / commit).iterdir())]
                self.page = json.dumps({"id": "org/repo", "sha": commit, "siblings": files}).encode()
            self.send_response(status)
            self.send_header("content-length", len(self.page))
            self.send_header("etag", f'"{commit}-{len(self.page)}"')
            self.send_header("x-repo-commit", commit)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.page)

    return Hub


if __name__ == "__main__":
    ThreadingHTTPServer(("", int(sys.argv[2])), hub(Path(sys.argv[1]), *sys.argv[3:])).serve_forever()
