"""The web pages of `dashboard` and `serve`. Each is sent as one document, which loads nothing else."""

import base64
import hashlib
import re
from importlib import resources

from starlette.responses import HTMLResponse

_INCLUDES = re.compile(r'<script src="(?P<script>[^"]+)"></script>|<link rel="stylesheet" href="(?P<style>[^"]+)">')


def page(name: str) -> HTMLResponse:
    """With its scripts and styles in place. The browser runs those, and nothing else."""
    folder, hashes = resources.files(__name__), {"script": "", "style": ""}

    def include(found: re.Match) -> str:
        tag = "script" if found["script"] else "style"
        text = folder.joinpath(found[tag]).read_text("utf-8")
        hashes[tag] += f" 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        return f"<{tag}>{text}</{tag}>"

    html = _INCLUDES.sub(include, folder.joinpath(name, "index.html").read_text("utf-8"))
    rules = [
        "default-src 'none'",
        "connect-src 'self'",
        "img-src data:",
        "frame-ancestors 'none'",
        "form-action 'none'",
    ]
    rules += [f"{tag}-src{allowed}" for tag, allowed in hashes.items()]
    return HTMLResponse(html, headers={"Content-Security-Policy": "; ".join(rules), "Cache-Control": "no-store"})
