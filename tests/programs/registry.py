"""A registry on loopback that serves /run/image as one image, and holds its layer back until the file `go` exists."""

import hashlib
import http.server
import json
import os
import subprocess
import time

open("/run/image/pulled", "w").close()  # or the engine would have this layer already
layer = subprocess.run(["tar", "-C", "/run/image", "-c", "."], capture_output=True, check=True).stdout
BLOBS = {}


def blob(data, kind):
    digest = "sha256:" + hashlib.sha256(data).hexdigest()
    BLOBS[digest] = data
    return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(data)}


layers = [blob(layer, "layer.v1.tar")]
machine = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
config = {"architecture": machine, "os": "linux", "rootfs": {"type": "layers", "diff_ids": [layers[0]["digest"]]}}
manifest = {"schemaVersion": 2, "config": blob(json.dumps(config).encode(), "config.v1+json"), "layers": layers}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        data = json.dumps(manifest).encode() if name == "latest" else BLOBS.get(name, b"{}")
        while data is layer and not os.path.exists("go"):
            time.sleep(0.05)
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


server = http.server.ThreadingHTTPServer(("127.0.0.1", 5000), Handler)
print("ready", flush=True)
server.serve_forever()
